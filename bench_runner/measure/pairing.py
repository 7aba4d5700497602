"""Measures two programs against each other, in pairs of live processes that take turns.

A machine's speed drifts over seconds, and only close alternation cancels that. Each pair of processes
gives one ratio, and the interval is taken over those.
"""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from bench_runner.config.config import Timing
from bench_runner.measure.subject import Subject
from bench_runner.measure.timing import warm_up
from bench_runner.protocol import Requests
from bench_runner.status import Status
from bench_runner.supervisor.client import Client
from bench_runner.supervisor.process import WorkerFailed

LEAST_PAIRS, LEAST_COMPILED_PAIRS = 4, 3
_SHORT_STEP_S = 0.05  # Below this, a turn's first step pays noticeably for the other worker's use of the caches.
_GPU_TURN_S, _THREADED_TURN_S, _CPU_TURN_S = 0.05, 0.02, 0.002
_WITH_RESERVE = 0.9  # of the budget. The reserve goes to pairs that meet a burst of noise.
_LATEST = 0.95
_STEADY = 0.008  # the standard error at which a pair needs no reserve
_MOST_EXTENSION = 3


@dataclass(frozen=True)
class _Plan:
    most_pairs: int
    share: float  # of the budget, without the reserve
    least_rounds: int


# With one thread, turns are short and the pairs' own differences are what is left to average out. With longer turns
# a pair has few rounds, and needs the reserve to outvote a burst of noise.
_SHORT_TURNS, _LONG_TURNS = _Plan(18, 0.8, 8), _Plan(10, 0.55, 0)
_MOST_FOR_ROUNDS = 0.08  # of the budget, for one pair to reach its least rounds


def _plan_for(*subjects: Subject) -> _Plan:
    return _SHORT_TURNS if all(subject.is_on_one_core for subject in subjects) else _LONG_TURNS


@dataclass(frozen=True)
class Pairing:
    ratios: list[float]  # B's time over A's, one for each pair
    seconds: list[tuple[list[float], list[float]]]  # each pair's samples of A and of B
    work_ratio: float  # B's work in a step over A's, which is 1 unless their batch or chunk sizes differ
    unpaired_because: str | None = None  # why whole processes alternated instead
    centre: Callable[[list[float]], float] = statistics.median

    def time_s(self, side: int) -> float:
        """Of a step of A (0) or B (1)."""
        return self.centre([sample for pair in self.seconds for sample in pair[side]])


@dataclass
class _Contestant:
    worker: Client
    work: float
    step_s: float
    turn_s: float
    rests: bool
    round: int
    seconds: list[float] = field(default_factory=list)

    def turn(self, iterations: int | None) -> float:
        """The median time of this turn. `iterations` is the most that this process is to take in all."""
        is_short = self.step_s < _SHORT_STEP_S
        count = max(2 if is_short else 1, math.ceil(self.turn_s / self.step_s))
        count = min(count, max(1, iterations - len(self.seconds))) if iterations else count
        kept = self.worker.call(Requests.sample, count=count + is_short)["seconds"]["step"][is_short:]
        if self.rests:
            self.worker.call(Requests.rest)
        self.seconds += kept
        return max(statistics.median(kept), 1e-9)


@dataclass(frozen=True)
class _Pair:
    ratio: float  # the second's time over the first's
    first: _Contestant
    second: _Contestant
    extended_s: float = 0.0


def measure_pairs(a: Subject, b: Subject, timing: Timing) -> Pairing:
    """Raises WorkerFailed if one of the two fails even alone."""
    if a.reads_data:
        return _run_pairs(a, b, timing, "A loader that waits for its turn fills its queue.")
    if max(a.ranks, b.ranks) > 1:
        return _run_pairs(a, b, timing, "Several ranks do not take turns.")
    try:
        return _run_pairs(a, b, timing, None)
    except WorkerFailed as failure:
        if failure.status == Status.TIMEOUT:
            raise
        return _run_pairs(a, b, timing, f"The two could not share the device. {failure}")


def _run_pairs(a: Subject, b: Subject, timing: Timing, unpaired_because: str | None) -> Pairing:
    """The first pair's cost fixes the number of pairs. No ratio bears on it, so the interval stays honest."""
    ratios: list[float] = []
    seconds = []
    least = LEAST_COMPILED_PAIRS if a.is_compiled or b.is_compiled else LEAST_PAIRS
    count = None if timing.processes == "auto" else timing.processes
    plan = _plan_for(a, b)
    start, each_s = time.monotonic(), plan.share * timing.budget_s / plan.most_pairs
    while len(ratios) < (count or 1):
        is_a_first, began = len(ratios) % 2 == 0, time.monotonic()
        order = [a, b] if is_a_first else [b, a]
        latest_end = start + _WITH_RESERVE * timing.budget_s - each_s * ((count or plan.most_pairs) - len(ratios) - 1)
        if timing.processes == "auto" and len(ratios) >= least and began + each_s > start + _LATEST * timing.budget_s:
            break  # The machine has slowed down since the first pair.
        pair = (
            _one_by_one(order, timing, least) if unpaired_because else _side_by_side(order, timing, least, latest_end)
        )
        ratios.append(pair.ratio if is_a_first else 1 / pair.ratio)
        side_a, side_b = (pair.first, pair.second) if is_a_first else (pair.second, pair.first)
        seconds.append((side_a.seconds, side_b.seconds))
        each_s = time.monotonic() - began - pair.extended_s
        count = count or max(
            least, min(plan.most_pairs, int((plan.share + _WITH_RESERVE) / 2 * timing.budget_s / each_s))
        )
    return Pairing(ratios, seconds, side_b.work / side_a.work, unpaired_because, a.centre)


def _open(stack: ExitStack, subject: Subject, timing: Timing) -> _Contestant:
    worker = stack.enter_context(subject.worker("paired"))
    prepared = worker.call(Requests.prepare, subject.build)
    # Both sides go on warming up alike while they take turns, so a short warm-up does.
    brief = timing.model_copy(update={"budget_s": timing.budget_s / _plan_for(subject).most_pairs / 2})
    step_s, workload = warm_up(worker, prepared, brief).step_s, prepared["workload"]
    is_threaded = prepared["facts"]["threads"] > 1 and not subject.reads_data
    turn_s = _GPU_TURN_S if subject.site.kind.is_accelerator else _THREADED_TURN_S if is_threaded else _CPU_TURN_S
    if is_threaded:
        worker.call(Requests.rest)
    return _Contestant(worker, workload["work"], max(step_s, 1e-6), turn_s, is_threaded, workload["round"])


def _side_by_side(order: list[Subject], timing: Timing, least: int, latest_end: float) -> _Pair:
    start, plan = time.monotonic(), _plan_for(*order)
    with ExitStack() as stack:
        first, second = (_open(stack, subject, timing) for subject in order)
        if first.worker.call(Requests.is_crowded) or second.worker.call(Requests.is_crowded):
            raise WorkerFailed(Status.OOM, "Together they leave so little memory that cuDNN may take slower plans.")
        iterations = None if timing.iterations == "auto" else timing.iterations
        logs: list[float] = []

        def take_round() -> None:
            times = {
                id(side): side.turn(iterations) for side in ((second, first) if len(logs) % 2 else (first, second))
            }
            logs.append(math.log(times[id(second)] / times[id(first)]))

        if iterations:
            while min(len(first.seconds), len(second.seconds)) < iterations:
                take_round()
            return _Pair(math.exp(statistics.median(logs)), first, second)

        # Where starting is slow, pairs are few and long, so that sampling gets at least as much time as starting.
        set_up_s = time.monotonic() - start
        planned_s = min(
            timing.budget_s / least, max(plan.share * timing.budget_s / plan.most_pairs - set_up_s, set_up_s)
        )
        for_rounds_s = _MOST_FOR_ROUNDS * timing.budget_s
        while (
            not logs
            or (spent_s := time.monotonic() - start) < set_up_s + planned_s
            or (len(logs) < plan.least_rounds and spent_s < for_rounds_s)
        ):
            take_round()
            take_round()  # in the other order
        planned_end = time.monotonic()
        while _standard_error(logs) > _STEADY and time.monotonic() < min(
            latest_end, planned_end + _MOST_EXTENSION * planned_s
        ):
            take_round()
            take_round()
        return _Pair(math.exp(statistics.median(logs)), first, second, time.monotonic() - planned_end)


def _standard_error(logs: list[float]) -> float:
    """Of their median, from their median absolute deviation."""
    centre = statistics.median(logs)
    return 1.86 * statistics.median(abs(value - centre) for value in logs) / math.sqrt(len(logs))


def _one_by_one(order: list[Subject], timing: Timing, least: int) -> _Pair:
    sides = []
    for subject in order:
        with ExitStack() as stack:
            side = _open(stack, subject, timing)
            affordable = max(3, int(timing.budget_s / least / 2 / side.step_s))
            count = min(affordable, 1000) if timing.iterations == "auto" else timing.iterations
            in_whole_rounds = math.ceil(count / side.round) * side.round
            side.seconds = side.worker.call(Requests.sample, count=in_whole_rounds)["seconds"]["step"]
            sides.append(side)
    first, second = (max(order[0].centre(side.seconds), 1e-9) for side in sides)
    return _Pair(second / first, sides[0], sides[1])
