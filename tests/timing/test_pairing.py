"""Pairing, on a machine whose clock the test moves."""

import itertools
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from bench_runner.protocol import TimedBlock
from bench_runner.timing import pairing
from bench_runner.timing.sequential import StoppingRule
from bench_runner.timing.turns import Pair
from tests.fake_workers import FakePool
from tests.harness import config_of, known

pytestmark = pytest.mark.quick


class Machine:
    """Every step takes `drift` longer than the one before, whoever takes it. Its second core is half as fast."""

    def __init__(self, monkeypatch, drift=0.0):
        self.now = 0.0
        self.log = []
        self._slowness = ((1 + drift) ** n for n in itertools.count())
        monkeypatch.setattr(pairing, "time", SimpleNamespace(monotonic=lambda: self.now))

    def step(self, seconds, core):
        seconds *= (1 + core) * next(self._slowness)
        self.now += seconds
        return seconds

    def factory(self, name, step_s, device="cpu", **options):
        pool = FakePool(lambda: nullcontext(Program(self, name, step_s, **options)))
        return pool.factory(config_of(*known("Scales"), "suite=inference", "threads=1"), device=device)


class Program:
    """Serves one worker's requests on that machine. Every `slow_every`-th step takes twice as long."""

    def __init__(self, machine, name, step_s, threads=1, slow_every=None, first_core=0):
        self._machine = machine
        self._name = name
        self._step_s = step_s
        self._threads = threads
        self._slow_every = slow_every
        self._first_core = first_core
        self._steps = 0

    def prepare(self, build):
        description = {"facts": {"threads": self._threads}, "work_sizes": {"work": 1, "round": 1}}
        return description | {"first_steps": [self._step_s], "settling_steps": 1}

    def turn(self, counts, core):
        self._machine.log.append((self._name, "turn", sum(counts)))
        if core is None:
            core = self._first_core
        blocks = [block(*(self._step(core) for _ in range(count))) for count in counts]
        if self._step_s < 0.05:
            blocks[0]["seconds"][0] *= 5  # cold caches
        return {"stretches": blocks, "core": core}

    def rest(self):
        self._machine.log.append((self._name, "rest", None))

    def settle(self):
        pass

    def is_crowded(self):
        return False

    def _step(self, core):
        self._steps += 1
        is_slow = self._slow_every and self._steps % self._slow_every == 0
        return self._machine.step(2 * self._step_s if is_slow else self._step_s, core)


def block(*seconds, lost_s=0.0, doubt_s=0.0, crowds_itself=False):
    return TimedBlock(seconds=list(seconds), lost_s=lost_s, doubt_s=doubt_s, crowds_itself=crowds_itself)


def timing(*overrides):
    return config_of("timing.warmup=1", *(f"timing.{override}" for override in overrides)).timing


def test_taking_turns_on_one_core_cancels_drift_and_cold_first_steps(monkeypatch):
    machine = Machine(monkeypatch, drift=0.01)
    sides = machine.factory("a", 0.01), machine.factory("b", 0.011, first_core=1)
    result = pairing.measure_pairs(*sides, timing("processes=2"))
    assert [pair.typical for pair in result.pairs] == pytest.approx([1.1, 1.1], rel=0.006)
    assert re.fullmatch("(abba)+(baab)+", "".join(name for name, op, _ in machine.log if op == "turn"))
    fixed = pairing.measure_pairs(*sides, timing("processes=2", "iterations=7"))
    assert [len(side) for pair in fixed.seconds for side in pair] == [7] * 4


def test_gpu_turns_last_50_ms_and_threads_come_to_rest_between_turns(monkeypatch):
    machine = Machine(monkeypatch)
    sides = [machine.factory(name, 0.001, "cuda:0", threads=2) for name in "ab"]
    pairing.measure_pairs(*sides, timing("processes=1", "budget_s=0.1"))
    turns = [(entry, following) for entry, following in itertools.pairwise(machine.log) if entry[1] == "turn"]
    assert turns and all(count > 50 and following[:2] == (name, "rest") for (name, _, count), following in turns)


def test_a_clear_difference_leaves_most_of_the_budget(monkeypatch):
    machine = Machine(monkeypatch)
    result = pairing.measure_pairs(machine.factory("a", 0.004), machine.factory("b", 0.006), timing())
    assert (len(result.pairs), result.ratio.verdict, result.ratio.estimate) == (4, "slower", pytest.approx(1.5))
    assert machine.now < 2


@pytest.mark.parametrize(("stage", "pairs", "verdict"), [("confirm", 6, "faster"), ("null", 4, "inconclusive")])
def test_a_confirmation_outlasts_its_budget_to_prove_a_clear_gain(monkeypatch, stage, pairs, verdict):
    machine = Machine(monkeypatch)
    steps_s = iter([0.07, 0.12, 0.08, 0.14, 0.1, 0.1])
    pool = FakePool(lambda: nullcontext(Program(machine, "b", next(steps_s))))
    config = config_of(*known("Scales"), "suite=inference", "threads=1", f"verify.stage={stage}")
    result = pairing.measure_pairs(machine.factory("a", 0.2), pool.factory(config), timing("budget_s=0.1"))
    assert (len(result.pairs), result.ratio.verdict) == (pairs, verdict)


@pytest.mark.parametrize(("step_s", "every"), [(0.004, 10), (0.004, 3), (0.004, 4), (0.0001, 10), (0.1, 10)])
def test_a_step_that_is_slow_now_and_then_fails_the_gate(monkeypatch, step_s, every):
    machine = Machine(monkeypatch)
    sides = machine.factory("a", step_s), machine.factory("b", step_s, slow_every=every)
    ratio = pairing.measure_pairs(*sides, timing("budget_s=45"), StoppingRule(limit=0.05)).ratio
    assert ratio.verdict == "slower" and ratio.typical < 1.1
    assert ratio.estimate - 1 == pytest.approx(1 / every, rel=0.25)


def test_known_waits_are_taken_off_and_doubtful_steps_dropped():
    rounds = [
        ([block(14, lost_s=4)], [block(30, doubt_s=8)]),
        ([block(25, doubt_s=8)], [block(19, lost_s=8), block(11, doubt_s=0.1)]),
        ([block(4, 16)], [block(8, 18, lost_s=4)]),
    ]
    pair = Pair.of_rounds(rounds)
    assert pair.counted == ([10, 4, 16], [11] * 4) and (pair.typical, pair.total) == pytest.approx((1.1, 1.1))
    assert pair.seconds == ([14, 25, 4, 16], [30, 19, 11, 8, 18])


def test_a_program_that_crowds_itself_keeps_its_waits():
    assert Pair.of_rounds([([block(10)], [block(20, lost_s=10, crowds_itself=True)])]).typical == pytest.approx(2)
    always = [([block(10)], [block(20, doubt_s=10)])] * 9 + [([block(10)], [block(10)])]
    assert Pair.of_rounds(always).typical == pytest.approx(2)
