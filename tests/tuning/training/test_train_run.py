"""A setting applied from outside to a training loop, in this process."""

import copy
import io
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from bench_runner.portable import train_calls, train_loaders, train_run
from bench_runner.portable.cores import usable_cores
from bench_runner.portable.train_run import TrainRun
from bench_runner.portable.train_setting import LoaderSetting, TrainSetting, TrainTarget


@pytest.fixture(autouse=True)
def with_gradients(monkeypatch):
    monkeypatch.setattr(train_run, "computes_in", lambda half, device_type: True)
    with torch.enable_grad():
        yield


@contextmanager
def applied(net, **changes):
    target = TrainTarget(device_type="cpu", cores=usable_cores(), modules=[train_calls.name_of(net)])
    run = TrainRun(TrainSetting(**changes), target, "marks")
    try:
        yield run
    finally:
        run.close()


def mlp(dropout=0.0):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4)]
    return nn.Sequential(*blocks, nn.Linear(8, 1))


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 3))


def train(net, shape=(12, 8), steps=6, optimizer=None, micro_batches=1):
    optimizer = optimizer or torch.optim.Adam(net.parameters(), lr=0.01)
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            loss = (net(torch.randn(shape)).view(-1) - 1).square().mean()
            loss.backward()
        losses += [loss.item(), nn.utils.clip_grad_norm_(net.parameters(), 0.5).item()]
        optimizer.step()
    return losses


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"autocast": "bf16"}, 0.03),
        ({"autocast": "fp16"}, 0.005),
        ({"optimizer": "fused"}, 1e-5),
        ({"optimizer": "foreach"}, 1e-5),
        ({"accumulate": 5}, 1e-5),
        ({"accumulate": 3, "checkpointing": 1.0, "autocast": "bf16", "optimizer": "fused"}, 0.03),
    ],
    ids=str,
)
def test_the_losses_and_the_clipped_norms_are_the_scripts_own(changes, tolerance):
    expected = train(mlp(), micro_batches=2)
    with applied(mlp(), **changes) as run:
        assert train(mlp(), micro_batches=2) == pytest.approx(expected, rel=tolerance)
    assert not run.left_out


def test_autocast_holds_in_training_alone_and_the_output_keeps_its_type():
    net = mlp()
    inner = []
    net[0].register_forward_hook(lambda _, __, output: inner.append(output.dtype))
    with applied(net, autocast="bf16"):
        assert net(torch.ones(2, 8)).dtype == torch.float32
        with torch.no_grad():
            net(torch.ones(2, 8))
    assert inner == [torch.bfloat16, torch.float32]


def test_fp16_keeps_tiny_gradients_and_skips_a_step_that_overflows():
    def gradient_of(net, factor):
        net.zero_grad()
        (factor * net(torch.ones(2, 8))).sum().backward()
        return net[-1].weight.grad

    expected = gradient_of(mlp(), 1e-8)
    net = mlp()
    with applied(net, autocast="fp16"):
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        assert (gradient_of(net, 1e-8) - expected).norm() < 0.02 * expected.norm()
        assert gradient_of(net, 100) is None
        optimizer.step()
        assert torch.equal(net[-1].weight, mlp()[-1].weight)
        assert gradient_of(net, 1).isfinite().all()


def test_channels_last_holds_within_the_model_alone():
    expected = train(cnn(), (3, 1, 9, 9))
    net = cnn()
    layouts = []
    net[0].register_forward_hook(lambda _, __, x: layouts.append(x.is_contiguous(memory_format=torch.channels_last)))
    with applied(net, channels_last=True, optimizer="fused"):
        assert train(net, (3, 1, 9, 9)) == pytest.approx(expected, rel=1e-4)
        assert all(layouts) and all(x.is_contiguous() for x in net.state_dict().values())
        torch.jit.script(cnn())


def test_the_scripts_own_checkpointing_draws_the_same_masks_again_in_channels_last():
    class Net(nn.Sequential):
        recomputes = False

        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False) if self.recomputes else super().forward(x)

    curves = []
    for Net.recomputes in (False, True):
        net = Net(*cnn()[:2], nn.Dropout(), cnn()[2])
        with applied(net, channels_last=True):
            curves.append(train(net, (3, 1, 9, 9)))
    assert curves[0] == curves[1]


def saved_bytes(net):
    sizes = {}

    def note(x):
        sizes[x.data_ptr()] = x.nbytes
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        net(torch.randn(256, 8))
    return sum(sizes.values())


def test_checkpointing_changes_no_bit_and_both_ways_keep_less():
    expected = train(mlp(dropout=0.3))
    plain_bytes = saved_bytes(mlp(dropout=0.3))
    with applied(mlp(), checkpointing=1.0):
        assert train(mlp(dropout=0.3)) == expected
        assert saved_bytes(mlp(dropout=0.3)) < 0.6 * plain_bytes
    with applied(mlp(), accumulate=4):
        assert saved_bytes(mlp(dropout=0.3)) < 0.2 * plain_bytes


def test_micro_batches_with_dropout_leave_the_generator_as_the_whole_batch_does():
    train(mlp(dropout=0.3))
    expected = torch.get_rng_state()
    with applied(mlp(), accumulate=4):
        train(mlp(dropout=0.3))
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize(
    "net", [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Sequential(nn.Linear(8, 8), nn.Softmax(0))], ids=str
)
def test_a_model_that_mixes_its_items_gets_whole_batches(net):
    expected = train(copy.deepcopy(net))
    with applied(net, accumulate=4) as run:
        assert train(copy.deepcopy(net)) == expected
    assert len(run.left_out) == 1


def test_a_checkpoint_is_a_plain_one_and_resumes_either_way():
    def start():
        net = mlp()
        return net, torch.optim.Adam(net.parameters(), lr=0.01)

    def resumed(saved):
        net, optimizer = start()
        net.load_state_dict(saved[0].state_dict())
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        return train(net, optimizer=optimizer)

    net, optimizer = start()
    train(net, optimizer=optimizer)
    expected = resumed((net, optimizer.state_dict()))
    plain_groups = optimizer.state_dict()["param_groups"]
    file = io.BytesIO()
    with applied(net, optimizer="fused", checkpointing=1.0):
        net, optimizer = start()
        train(net, optimizer=optimizer)
        torch.save((net, optimizer.state_dict()), file)
        assert resumed((net, optimizer.state_dict())) == pytest.approx(expected, rel=1e-4)
    assert b"bench_runner" not in file.getvalue()
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert saved[1]["param_groups"] == plain_groups
    assert resumed(saved) == pytest.approx(expected, rel=1e-4)


def test_a_state_in_another_layout_than_its_weight_is_not_fused():
    def final_weight(**changes):
        net = cnn().append(nn.Flatten()).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        train(net, (3, 1, 9, 9), optimizer=optimizer)
        for state in optimizer.state.values():
            state.update({name: x.contiguous() for name, x in state.items()})
        with applied(net, **changes):
            train(net, (3, 1, 9, 9), optimizer=optimizer)
        return net[2].weight

    assert torch.allclose(final_weight(optimizer="fused"), final_weight(), atol=1e-6)


@pytest.mark.parametrize("scope", ["whole", "blocks"])
def test_only_the_usual_shape_is_compiled_and_a_failing_compiler_is_left_out(monkeypatch, scope):
    sizes = []

    def backend(graph, inputs):
        def run(*values):
            sizes.append(max(len(x) for x in values))
            return graph(*values)

        return run

    def losses(net):
        return [*train(net, (12, 8)), *train(net, (9, 8)), *train(net, (12, 8), steps=1)]

    expected = losses(mlp(dropout=0.3))
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, dynamic, options: original(function, backend=backend))
    with applied(mlp(), compile=scope) as run:
        assert losses(mlp(dropout=0.3)) == expected
    assert (sizes, run.left_out) == ([12] * 7 * {"whole": 1, "blocks": 4}[scope], [])

    torch.compiler.reset()
    backend = lambda graph, inputs: 1 / 0  # noqa: E731, F811
    with applied(mlp(), compile=scope) as run:
        assert losses(mlp(dropout=0.3)) == expected
    assert len(run.left_out) == 1
    torch.compiler.reset()


def test_another_model_is_left_alone():
    expected = train(cnn(), (3, 1, 9, 9))
    with applied(mlp(), autocast="bf16") as run:
        assert train(cnn(), (3, 1, 9, 9)) == expected
    assert len(run.left_out) == 1


class Numbers(Dataset):
    offset = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        return index + self.offset, info.seed if info else 0


def test_kept_workers_keep_the_order_and_follow_a_change_and_an_inner_loop():
    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(Numbers(), batch_size=2, shuffle=True)
        items = []
        workers = {}
        for epoch in range(4):
            if epoch == 2:
                loader.dataset.offset = 100
            for position, (numbers, seeds) in enumerate(loader):
                items += numbers.tolist()
                workers[epoch] = int(seeds[0])
                if (epoch, position) == (3, 0):
                    items += [number for inner, _ in loader for number in inner.tolist()]
        assert (loader.num_workers, loader.persistent_workers) == (0, False)
        return items, workers

    expected, _ = epochs()
    name = train_loaders.name_of(DataLoader(Numbers(), shuffle=True))
    with applied(mlp(), loaders={name: LoaderSetting(num_workers=1, persistent_workers=True)}):
        items, workers = epochs()
    assert items == expected
    assert 0 != workers[0] == workers[1] != workers[2] == workers[3]
