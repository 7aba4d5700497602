"""Measures two programs against each other, in pairs of live processes that take turns.

A machine's speed drifts over seconds, and only close alternation cancels that. Each pair of processes
gives one ratio, and the interval is taken over those.
"""

import math
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from bench_runner.experiment.config import Timing
from bench_runner.launch import sampling
from bench_runner.launch.subject import Subject
from bench_runner.launch.workers import Worker, WorkerFailed
from bench_runner.status import Status

LEAST_PAIRS, LEAST_COMPILED_PAIRS, MOST_PAIRS = 4, 3, 24
_LEAST_ROUNDS = 2  # one in each order
_SHORT_STEP_S = 0.05  # Below this, a turn's first step pays noticeably for the other worker's use of the caches.
_GPU_TURN_S, _THREADED_TURN_S, _CPU_TURN_S = 0.05, 0.02, 0.002
_LEAST_SHARE_SAMPLING = 0.6  # of a pair's time, where setting up is quick


@dataclass(frozen=True)
class Pairing:
    ratios: list[float]  # B's time over A's, one for each pair
    seconds: list[tuple[list[float], list[float]]]  # each pair's samples of A and of B
    work_ratio: float  # B's work in a step over A's, which is 1 unless their batch or chunk sizes differ
    unpaired_because: str | None = None  # why whole processes alternated instead


@dataclass
class _Side:
    worker: Worker
    work: float
    step_s: float
    turn_s: float
    rests: bool
    seconds: list[float] = field(default_factory=list)

    def turn(self, most: int | None = None) -> float:
        """The median time of this turn."""
        is_short = self.step_s < _SHORT_STEP_S
        count = max(2 if is_short else 1, math.ceil(self.turn_s / self.step_s))
        count = min(count, most) if most else count
        kept = self.worker.call("sample", count=count + is_short)["seconds"]["step"][is_short:]
        if self.rests:
            self.worker.call("rest")
        self.seconds += kept
        return max(statistics.median(kept), 1e-9)


def measure_pairs(a: Subject, b: Subject, timing: Timing) -> Pairing:
    """Raises WorkerFailed if one of the two fails even alone."""
    try:
        return _run_pairs(a, b, timing, None)
    except WorkerFailed as failure:
        if failure.status == Status.TIMEOUT:
            raise
        return _run_pairs(a, b, timing, f"The two could not share the device. {failure}")


def _run_pairs(a: Subject, b: Subject, timing: Timing, unpaired_because: str | None) -> Pairing:
    """The first pair's cost fixes the number of pairs. No result bears on it, so the interval stays honest."""
    ratios: list[float] = []
    seconds = []
    least = LEAST_COMPILED_PAIRS if a.is_compiled or b.is_compiled else LEAST_PAIRS
    count = None if timing.processes == "auto" else timing.processes
    while len(ratios) < (count or 1):
        start = time.monotonic()
        is_a_first = len(ratios) % 2 == 0
        order = [a, b] if is_a_first else [b, a]
        ratio, first, second = (_one_by_one if unpaired_because else _side_by_side)(order, timing, least)
        ratios.append(ratio if is_a_first else 1 / ratio)
        side_a, side_b = (first, second) if is_a_first else (second, first)
        seconds.append((side_a.seconds, side_b.seconds))
        count = count or max(least, min(MOST_PAIRS, int(0.95 * timing.budget_s / (time.monotonic() - start))))
    return Pairing(ratios, seconds, side_b.work / side_a.work, unpaired_because)


def _open(stack: ExitStack, subject: Subject, timing: Timing) -> _Side:
    worker = stack.enter_context(subject.worker("paired"))
    prepared = worker.call("prepare", **subject.request)
    # Both sides go on warming up alike while they take turns, so a short warm-up does.
    brief = timing.model_copy(update={"budget_s": timing.budget_s / MOST_PAIRS})
    warm_up = sampling.warm_up(
        lambda count: worker.call("sample", count=count)["seconds"]["step"],
        brief,
        prepared["first_steps"],
        prepared["settling_steps"],
    )
    is_threaded = prepared["facts"]["threads"] > 1
    turn_s = _GPU_TURN_S if subject.site.device != "cpu" else _THREADED_TURN_S if is_threaded else _CPU_TURN_S
    if is_threaded:
        worker.call("rest")
    return _Side(worker, prepared["facts"]["work"], max(min(warm_up.seconds[-3:]), 1e-6), turn_s, is_threaded)


def _side_by_side(order: list[Subject], timing: Timing, least: int) -> tuple[float, _Side, _Side]:
    start = time.monotonic()
    with ExitStack() as stack:
        first, second = (_open(stack, subject, timing) for subject in order)
        set_up_s = time.monotonic() - start
        share = _LEAST_SHARE_SAMPLING / (1 - _LEAST_SHARE_SAMPLING)
        allowed_s = min(timing.budget_s / least, max(timing.budget_s / MOST_PAIRS - set_up_s, share * set_up_s))
        end = time.monotonic() + allowed_s
        logs: list[float] = []

        def left(side: _Side) -> int | None:
            return None if timing.iterations == "auto" else max(1, timing.iterations - len(side.seconds))

        while (
            len(logs) < _LEAST_ROUNDS or len(logs) % 2 or time.monotonic() < end
            if timing.iterations == "auto"
            else min(len(first.seconds), len(second.seconds)) < timing.iterations
        ):
            times = {id(side): side.turn(left(side)) for side in ((first, second), (second, first))[len(logs) % 2]}
            logs.append(math.log(times[id(second)] / times[id(first)]))
    return math.exp(statistics.median(logs)), first, second


def _one_by_one(order: list[Subject], timing: Timing, least: int) -> tuple[float, _Side, _Side]:
    sides = []
    for subject in order:
        with ExitStack() as stack:
            side = _open(stack, subject, timing)
            affordable = max(3, int(timing.budget_s / least / 2 / side.step_s))
            count = min(affordable, 1000) if timing.iterations == "auto" else timing.iterations
            side.seconds = side.worker.call("sample", count=count)["seconds"]["step"]
            sides.append(side)
    first, second = (max(statistics.median(side.seconds), 1e-9) for side in sides)
    return second / first, sides[0], sides[1]
