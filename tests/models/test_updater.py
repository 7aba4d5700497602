import pytest
import torch

from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.config.precision import Precision
from bench_runner.models.training.updater import Updater

pytestmark = pytest.mark.quick


def train(steps, gradient, weights="fp32", **options):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    updater = Updater([layer.weight], TrainSpec(**options), Precision(weights=weights), "cpu")
    if weights == "fp16":
        layer.half()
    updater.start()
    for _ in range(steps):
        updater.backward(layer.weight.float().sum() * gradient)
        updater.update()
    return layer.weight.item(), updater


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"momentum": 0.5}, 1 - 0.1 * 2 - 0.1 * 3),
        ({"momentum": 0, "weight_decay": 1}, (1 - 0.1 * 3) - 0.1 * 2.7),
        ({"optimizer": "adam"}, 0.8),
        ({"optimizer": "adamw", "weight_decay": 1}, (0.9 - 0.1) * 0.9 - 0.1),
        ({"optimizer": "none"}, 1),
    ],
)
def test_two_steps_of_each_optimizer(options, expected):
    assert train(2, 2.0, lr=0.1, **options)[0] == pytest.approx(expected)


def test_master_weights_add_up_updates_that_fp16_would_round_away():
    weight, _ = train(100, 1.0, "fp16", lr=1e-4, momentum=0, loss_scale=128)
    assert weight == pytest.approx(0.99, abs=5e-4)


def test_a_dynamic_scale_halves_until_the_gradient_fits():
    _, updater = train(10, 5.0, "fp16")  # 5 * 2**13 is the first below fp16's 65504
    assert (updater.skipped_steps, updater.loss_scale, updater.is_searching_for_scale) == (3, 2**13, False)
