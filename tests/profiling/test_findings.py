"""Scripts with known costs, watched in this process. Their trials run in real forks."""

import random
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from bench_runner.profiling.findings.inside.cores import available_cores
from tests.profiling.finding import Costs, findings_of, is_planted
from tests.profiling.watching import Items, spend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="trials need Linux")
BATCH = torch.ones(8, 4)
STEPS = range(40)


def update(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loss.backward()
    optimizer.step()


def slow_for_single_items():
    return Costs(lambda x: 8 + 2 * len(x.reshape(-1, 4))).eval()


def no_workers():
    model = Costs(lambda x: 10, nn.Linear(2, 2))
    loader = DataLoader(Items(80, item_ms=15), batch_size=2)  # planted
    for batch in loader:
        update(model, model(batch).sum())


def slow_generator():
    def batches():
        for _ in STEPS:
            spend(30)  # planted
            yield BATCH

    model = Costs()
    for batch in batches():
        update(model, model(batch).sum())


def gradients_on():
    model = Costs(lambda x: 6 + 4 * torch.is_grad_enabled()).eval()
    kept = []
    for _ in STEPS:
        kept.append(model(BATCH))  # planted


def teacher_with_gradients():
    student = Costs()
    teacher = Costs(lambda x: 5 + 5 * torch.is_grad_enabled()).eval()
    for _ in STEPS:
        target = teacher(BATCH).detach()  # planted
        update(student, (student(BATCH) - target).sum())


def dropout_on():
    model = Costs(lambda x: 10, nn.Linear(4, 4), nn.Dropout())
    with torch.no_grad():
        for _ in STEPS:
            model(BATCH)  # planted


def functional_dropout_on():
    class Drops(Costs):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), training=self.training)

    model = Drops()
    with torch.no_grad():
        for _ in STEPS:
            model(BATCH)  # planted


def single_items():
    def classify(row):
        return model(row).argmax().item()  # planted

    model = slow_for_single_items()
    with torch.no_grad():
        return [classify(row) for row in torch.ones(40, 4)]


def padded_tokens():
    model = Costs(lambda x: x.shape[1], nn.Embedding(9, 4)).eval()
    tokens = torch.tensor([[5, 6, 7] + [1] * 13, [4, 5, 6, 7, 8] + [1] * 11, [2, 3, 4, 5] + [1] * 12])
    with torch.inference_mode():
        for _ in STEPS:
            model(tokens)  # planted


def many_threads():
    torch.set_num_threads(4 * available_cores())  # planted
    model = Costs(lambda x: 10 * torch.get_num_threads() / (4 * available_cores()) + 10).eval()
    with torch.no_grad():
        for _ in STEPS:
            model(BATCH)


def anomaly_mode():
    model = Costs(lambda x: 10 + 10 * torch.is_anomaly_enabled())
    with torch.autograd.set_detect_anomaly(True):  # planted
        for _ in STEPS:
            update(model, model(BATCH).sum())


def slow_helper():
    def log():
        spend(2)
        spend(8)  # planted

    model = Costs()
    for _ in STEPS:
        update(model, model(BATCH).sum())
        log()


def rebuilt_model():
    class Large(Costs):
        def __init__(self):
            super().__init__()
            spend(30)

    with torch.no_grad():
        for _ in STEPS:
            model = Large().eval()  # planted
            model(BATCH)


@pytest.mark.parametrize(
    ("script", "kind", "share"),
    [
        (no_workers, "starved_loader", 0.75),
        (slow_generator, "starved_loader", 0.75),
        (gradients_on, "gradients_in_inference", 0.4),
        (teacher_with_gradients, "gradients_in_inference", 0.25),
        (dropout_on, "training_mode_in_inference", 0),
        (functional_dropout_on, "training_mode_in_inference", 0),
        (single_items, "item_by_item", 0.75),
        (padded_tokens, "padding", 0.75),
        (many_threads, "too_many_threads", 0.375),
        (anomaly_mode, "anomaly_detection", 0.5),
        (slow_helper, "slow_line", 0.5),
        (rebuilt_model, "model_rebuilt", 0.75),
    ],
)
def test_a_planted_cause_is_the_only_finding(script, kind, share):
    (found,) = findings_of(script)
    assert (found.kind, found.share) == (kind, pytest.approx(share, abs=0.02))
    assert is_planted(found)


def training_with_validation():
    model = Costs(lambda x: 10, nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    for _ in range(3):
        model.train()
        for batch in DataLoader(Items(18, item_ms=0.1), batch_size=4):
            update(model, model(batch).sum())
            spend(0.5)
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(Items(9, item_ms=0.1), batch_size=4):
                model(batch)


def adversarial_training():
    generator = Costs(lambda x: 10, nn.Linear(4, 4), nn.BatchNorm1d(4))
    critic = Costs()
    for _ in STEPS:
        with torch.no_grad():
            fake = generator(BATCH)
        update(critic, critic(fake).sum())
        update(generator, critic(generator(BATCH)).sum())


def loss_from_a_hook():
    model = Costs()
    features = []
    model.layers.register_forward_hook(lambda module, args, result: features.append(result))
    model.register_forward_hook(lambda module, args, result: result * 2)
    for _ in STEPS:
        model(BATCH)
        update(model, features.pop().sum())


def result_changed_in_place():
    model = Costs()
    for _ in STEPS:
        update(model, model(torch.ones(2, 3, 4)).relu_().sum())


def saliency():
    model = Costs().eval()
    for _ in STEPS:
        x = BATCH.clone().requires_grad_()
        torch.autograd.grad(model(x).sum(), x)


def monte_carlo_dropout():
    model = Costs(lambda x: 10, nn.Linear(4, 4), nn.Dropout()).eval()
    model.layers[1].train()
    with torch.no_grad():
        for _ in STEPS:
            model(BATCH)


def training_mode_without_effect():
    model = Costs()
    with torch.no_grad():
        for _ in STEPS:
            model(BATCH)


def autoregression():
    model = slow_for_single_items()
    tokens = [0.0]
    with torch.no_grad():
        for _ in STEPS:
            tokens.append(model(torch.full((1, 4), tokens[-1])).max().item())


def state_in_the_module():
    class Recurrent(Costs):
        state = 0

        def forward(self, x):
            self.state = self.state + super().forward(x)
            return self.state

    model = Recurrent(lambda x: 8 + 2 * len(x)).eval()
    with torch.no_grad():
        for row in torch.ones(40, 1, 4):
            model(row)


def training_on_single_items():
    model = slow_for_single_items().train()
    for row in torch.ones(40, 1, 4):
        update(model, model(row).sum())


def features_that_end_in_zeros():
    model = Costs(lambda x: x.shape[1], nn.Linear(16, 4)).eval()
    rows = torch.cat([torch.ones(4, 4), torch.zeros(4, 12)], dim=1)
    with torch.no_grad():
        for _ in STEPS:
            model(rows)


def gradients_for_each_sample():
    model = Costs()
    for _ in STEPS:
        torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(3, 8, 4))


@pytest.mark.parametrize(
    "script",
    [
        training_with_validation,
        adversarial_training,
        loss_from_a_hook,
        result_changed_in_place,
        saliency,
        monte_carlo_dropout,
        training_mode_without_effect,
        autoregression,
        state_in_the_module,
        training_on_single_items,
        features_that_end_in_zeros,
        gradients_for_each_sample,
    ],
)
def test_a_healthy_script_has_no_finding(script):
    assert findings_of(script) == []


def test_validation_through_the_line_that_trains():
    model = Costs(lambda x: 10, nn.Linear(4, 4), nn.Dropout())

    def script():
        for is_training in ([True] * 4 + [False] * 4) * 5:
            loss = model(BATCH).sum()
            if is_training:
                update(model, loss)

    assert {found.kind for found in findings_of(script)} == {"training_mode_in_inference", "gradients_in_inference"}


def test_trials_change_nothing_in_the_script(tmp_path, capfd):
    model = Costs(lambda x: 10 + 10 * model.training, nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    calls = []

    def note(*_):
        calls.append(random.random())
        log.write("x")
        log.flush()
        print("x", end="", flush=True)

    def script():
        with torch.no_grad():
            for _ in STEPS:
                model(BATCH)
        states.append(torch.get_rng_state())

    states = []
    model.register_forward_hook(note)
    with (tmp_path / "log").open("w") as log:
        (found,) = findings_of(script)
    assert found.share == pytest.approx(0.5)  # so the trial has run
    assert len(calls) == model.layers[1].num_batches_tracked == len(STEPS)
    assert (tmp_path / "log").read_text() == capfd.readouterr().out == "x" * len(STEPS)
    assert model.training and torch.equal(states[0], torch.get_rng_state())


@pytest.mark.slow
def test_graph_breaks_and_recompiles_name_their_lines():
    class Prints(Costs):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
                print(end="")  # planted
            return x

    class PrintsOnce(Costs):
        def forward(self, x):
            x = self.layers(x)
            print(end="")  # planted
            return x + 1

    class Counts(Costs):
        calls = 0

        def forward(self, x):
            self.calls += 1  # planted
            return self.layers(x) * self.calls

    def script(model):
        compiled = torch.compile(model.eval(), backend="eager")
        with torch.no_grad():
            for _ in range(4):
                compiled(BATCH)
                spend(0.1)

    cases = {PrintsOnce: "graph_break", Counts: "recompiles"}
    if torch.__version__ >= "2.10":  # torch 2.9 keeps no record of a break in a loop.
        cases[Prints] = "graph_break"
    for kind_of_model, kind in cases.items():
        try:
            found = findings_of(partial(script, kind_of_model()))
        finally:
            torch.compiler.reset()
        assert [finding.kind for finding in found] == [kind], found
        # torch 2.9 does not say which line a failed check comes from, so the finding has the function's.
        assert is_planted(found[0]) or (kind == "recompiles" and torch.__version__ < "2.10"), found


def test_a_module_that_has_no_truth_value_is_tried_like_any_other():
    class LikeCompiled(Costs):
        def __len__(self):
            raise TypeError("It does not support len().")

    def script():
        model = LikeCompiled().eval()
        with torch.no_grad():
            for _ in STEPS:
                model(BATCH[:1])

    assert [finding.kind for finding in findings_of(script)] == ["item_by_item"]
