"""The agent that takes a training script's curves, in this process."""

import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from bench_runner.tuning.training.inside.agent import TrainingAgent
from bench_runner.verify.curves.curves import TrainingRun
from bench_runner.verify.curves.judging import data_difference


class Stopped(BaseException):
    pass


class Context:
    folder = Path()

    def __init__(self, options):
        defaults = {"steps": 8, "least_steps": 1, "least_s": 0, "most_s": 1e9, "jitter": 0.0, "seed": 0}
        self.options = defaults | {"draws": None, "records_draws": False} | options
        self.launched_s = time.monotonic()

    def note_call(self):
        pass

    def is_due(self):
        return False

    def stop(self):
        raise Stopped


def watched(script, **options):
    agent = TrainingAgent(Context(options))
    torch.manual_seed(0)
    try:
        with suppress(Stopped), torch.enable_grad():
            script()
        result = agent.finish()
    finally:
        agent.detach()
    return TrainingRun(**result["run"]), result["facts"]


@pytest.mark.parametrize("kind", ["accumulating", "scaled", "two optimizers", "by hand", "closure"])
def test_a_step_is_an_update_and_its_loss_the_sum_of_its_passes(kind):
    expected = []

    def script():
        net = nn.Linear(3, 1)
        scaler = torch.amp.GradScaler("cpu", enabled=kind == "scaled")
        if kind != "by hand":
            optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in net.parameters()]

        def one_pass():
            loss = net(torch.randn(4, 3)).square().mean()
            expected[-1] += loss.item()
            scaler.scale(loss).backward()

        while True:
            expected.append(0.0)
            net.zero_grad()
            if kind == "closure":
                optimizers[0].step(one_pass)
                continue
            for _ in range(3 if kind == "accumulating" else 1):
                one_pass()
            if kind == "by hand":
                net.weight.data -= 0.1 * net.weight.grad
                continue
            for optimizer in optimizers[: 1 + (kind == "two optimizers")]:
                scaler.step(optimizer)
            scaler.update()

    run, facts = watched(script)
    assert run.losses == pytest.approx(expected[:8])
    assert (facts["has_optimizer"], facts["has_scaler"]) == (kind != "by hand", kind == "scaled")


def with_dropout():
    net = nn.Sequential(nn.Linear(3, 16), nn.Dropout(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(net.parameters())
    loader = DataLoader(torch.randn(8, 3), batch_size=4, shuffle=True)
    while True:
        for batch in loader:
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()


def test_a_replica_draws_other_masks_on_the_same_batches():
    baseline, facts = watched(with_dropout, records_draws=True)
    assert facts["draws_random_numbers"] and facts["optimizer_kernels"] == ["fused", "foreach"]
    assert [loader["epoch_steps"] for loader in facts["loaders"].values()] == [[1, 3, 5, 7]]
    assert watched(with_dropout)[0] == baseline

    jittered, _ = watched(with_dropout, jitter=1e-4, seed=1)
    assert baseline.losses != jittered.losses == pytest.approx(baseline.losses, rel=1e-2)
    redrawn, _ = watched(with_dropout, draws=".", seed=1)
    assert redrawn.losses != pytest.approx(baseline.losses, rel=1e-2)
    assert data_difference(redrawn, baseline) is None


def test_without_a_loader_the_models_inputs_stand_for_the_data():
    def script(chance):
        net = nn.Linear(3, 1)
        while True:
            net(torch.randn(4, 3, generator=chance)).sum().backward()

    runs = [watched(lambda: script(torch.Generator().manual_seed(seed)))[0] for seed in (1, 1, 2)]  # noqa: B023
    assert data_difference(runs[1], runs[0]) is None
    assert data_difference(runs[2], runs[0])[1] == 1
