import itertools
import random

import pytest

from bench_runner.timing import sampling
from tests.harness import config_of

pytestmark = pytest.mark.quick


class Steps:
    """Steps that take the given times, on no real clock."""

    def __init__(self, seconds):
        self.left, self.taken = iter(seconds), []

    def __call__(self, count):
        self.taken += itertools.islice(self.left, count)
        return self.taken[-count:]


def timing(*overrides):
    return config_of(*(f"timing.{override}" for override in overrides)).timing


def test_warm_up_outlasts_a_slow_start():
    steps = Steps(itertools.chain([0.3, 0.2, 0.1, 0.1, 0.1, 0.05, 0.03], itertools.repeat(0.02)))
    warm_up = sampling.warm_up(steps, timing(), [1.0], 1)
    assert steps(1) == [0.02] and len(warm_up.seconds) < 20 and not warm_up.is_cut_short


def test_warm_up_of_a_slow_model_goes_on_only_while_times_plunge():
    assert sampling.warm_up(Steps(itertools.repeat(11.0)), timing(), [12.0], 1).seconds == [12, 11]
    assert sampling.warm_up(Steps([7.6, 3.0, 3.0, 3.0]), timing(), [170.0], 1).seconds == [170, 7.6, 3, 3]


def test_warm_up_says_when_the_budget_cut_it_short():
    assert sampling.warm_up(Steps(0.1 * 0.97**n for n in range(999)), timing("budget_s=5"), [0.1], 1).is_cut_short


def test_steady_steps_stop_early_and_noisy_ones_at_the_budget():
    rng = random.Random(0)
    steady, noisy = Steps(itertools.repeat(0.02)), Steps(rng.uniform(0.01, 0.03) for _ in itertools.count())
    for steps in (steady, noisy):
        sampling.sample(steps, timing("budget_s=10"), 0.02)
    assert len(steady.taken) == 10
    assert 1.9 < sum(noisy.taken) < 2.1


def test_processes_are_added_until_the_interval_is_tight_or_the_budget_spent():
    def wants(medians, *overrides, is_compiled=False):
        return sampling.wants_process([[median] * 5 for median in medians], timing(*overrides), is_compiled)

    assert wants([0.1, 0.1])
    assert not wants([0.1, 0.1001, 0.1002])
    assert wants([0.1, 0.11, 0.12])
    assert not wants([0.1, 0.11, 0.12], "budget_s=1")
    assert not wants([0.1, 0.11, 0.12], is_compiled=True)
    assert not wants([0.1, 0.12] * 5)
    assert wants([0.1] * 3, "processes=4") and not wants([0.1], "processes=1")
