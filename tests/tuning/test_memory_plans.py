"""Which step settings are added to make a training batch fit, on predictions with a known formula."""

from types import SimpleNamespace

import pytest

from bench_runner.config.compose.composer import Composer
from bench_runner.config.variants import step_settings
from bench_runner.devices.spec import CPU
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Overhead
from bench_runner.tuning.limits import MemoryBound
from bench_runner.tuning.memory_plans import with_memory_plans
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import FUSED, plan_search
from tests.harness import known

pytestmark = pytest.mark.quick

STEP = ["device=cpu", *known("Scales"), "suite=train", "batch_size=16", "precision=fp32", "optimize=default"]


def predictor(config, benchmark):
    """An item takes 100 bytes, of which checkpointing saves up to 80."""
    options = config.suite[benchmark]

    def at(batch_size, micro_batches=None):
        items = batch_size / (micro_batches or options.accumulate or 1)
        size = round(items * (100 - 80 * (options.checkpointing or 0)))
        return Prediction(size, size, size, {})

    return SimpleNamespace(at=at, kind=CPU, columns={}, overhead=lambda *_: Overhead())


def planned(limit_bytes, *overrides):
    plan = plan_search(Composer(), [*STEP, *(f"suite.train.{override}" for override in overrides)], TuneOptions())
    return with_memory_plans(plan, SimpleNamespace(predictor=predictor), MemoryBound(limit_bytes, False))


@pytest.mark.parametrize(
    ("limit_bytes", "fixed", "expected"),
    [
        (1600, [], [{}]),
        (700, [], [{"accumulate": 4}, {"checkpointing": 0.75}]),
        (200, [], [{"accumulate": 8}, {"accumulate": 2, "checkpointing": 1.0}]),
        (1, [], [{"accumulate": 16, "checkpointing": 1.0}]),
        (700, ["accumulate=1"], [{"checkpointing": 0.75}]),
        (700, ["checkpointing=0"], [{"accumulate": 4}]),
        (700, ["accumulate=2"], [{"accumulate": 2, "checkpointing": 0.25}]),
        (700, ["fused=true"], [{"accumulate": 4, "fused": True}, {"checkpointing": 0.75, "fused": True}]),
        (1, ["accumulate=1", "checkpointing=0"], [{}]),
    ],
    ids=str,
)
def test_the_least_of_each_kind_that_fits_and_that_the_user_has_not_fixed(limit_bytes, fixed, expected):
    plan = planned(limit_bytes, *fixed)
    chosen = [step_settings(experiment.plain) for experiment in plan.experiments]
    assert chosen == [{f"suite.train.{name}": value for name, value in steps.items()} for steps in expected]
    assert plan.has_users_setting == (expected == [{}])


def test_a_fused_optimizer_is_tried_on_the_leader_unless_it_is_switched_off():
    assert FUSED in planned(700).tweaks and FUSED not in planned(700, "fused=false").tweaks
