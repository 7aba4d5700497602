"""Measures two programs against each other, in pairs of live processes that take turns.

A machine's speed drifts over seconds, and only close alternation cancels that. Each pair of processes
gives one ratio, and pairs are added until the question is answered or the budget is spent.
"""

import math
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from bench_runner.config.config import Timing
from bench_runner.protocol import CoreLoad, Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.alone import warm_up
from bench_runner.timing.sequential import MOST_PAIRS, StoppingRule
from bench_runner.timing.turns import Pair, Round, Turn, undisturbed
from bench_runner.timing.verdict import Ratio

LEAST_PAIRS, LEAST_COMPILED_PAIRS = 4, 3
UNEVEN = "Some steps are far slower than the rest,"
_SHORT_STEP_S = 0.05  # Below this, a turn's first step pays noticeably for the other worker's use of the caches.
_GPU_TURN_S, _THREADED_TURN_S, _CPU_TURN_S = 0.05, 0.015, 0.002
_STRETCH_S = 0.001  # The kernel's account is read no oftener, or reading it would slow short steps.
_ROUNDS, _STEPS = 8, 20  # that a pair wants
# Shares of the budget. Processes differ from each other, so many short pairs tell more than a few long ones.
_FOR_STEPS, _FOR_ROUNDS, _FOR_WARMING_UP, _FOR_ALL = 1 / 8, 1 / 15, 1 / 30, 0.97
_UNPAIRED_S = 2.0  # for each process, where the budget allows more than the least pairs
_WHICH_IS_FASTER = StoppingRule()


@dataclass(frozen=True)
class Pairing:
    ratio: Ratio
    pairs: list[Pair]
    unpaired_because: str | None = None  # why whole processes alternated instead
    centre: Callable[[list[float]], float] = statistics.median

    @property
    def seconds(self) -> list[tuple[list[float], list[float]]]:
        """Each pair's samples of A and of B."""
        return [pair.seconds for pair in self.pairs]

    @property
    def disturbed_share(self) -> float:
        return statistics.fmean(pair.disturbed_share for pair in self.pairs)

    def time_s(self, side: int) -> float:
        """Of a step of A (0) or B (1), of the kind that the ratio is of."""
        centre = self.centre if self.ratio.typical is None else statistics.fmean
        return centre([sample for pair in self.pairs for sample in pair.counted[side]])


@dataclass
class _Contestant:
    worker: Client
    work: float
    step_s: float
    turn_s: float
    rests: bool
    round: int
    taken: int = 0

    def turn(self, iterations: int | None, is_longer: bool, core: int | None) -> tuple[Turn, int | None]:
        """`iterations` is the most that this process is to take in all. Also returns the core for the next turn."""
        is_short, size = self.step_s < _SHORT_STEP_S, math.ceil(_STRETCH_S / self.step_s)
        count = max(2, math.ceil(self.turn_s / self.step_s)) + is_longer if is_short else 1
        count = min(count, max(1, iterations - self.taken)) if iterations else count
        counts = [1] * is_short + [min(size, count - at) for at in range(0, count, size)]
        turned = self.worker.call(Requests.turn, counts, core)
        if self.rests:
            self.worker.call(Requests.rest)
        self.taken += count
        return turned["stretches"][is_short:], turned["core"]


def measure_pairs(
    a: WorkerFactory, b: WorkerFactory, timing: Timing, question: StoppingRule = _WHICH_IS_FASTER
) -> Pairing:
    """Raises WorkerFailed if one of the two fails even alone."""
    if a.reads_data:
        return _run_pairs(a, b, timing, question, "A loader that waits for its turn fills its queue.")
    if max(a.ranks, b.ranks) > 1:
        return _run_pairs(a, b, timing, question, "Several ranks do not take turns.")
    try:
        return _run_pairs(a, b, timing, question, None)
    except WorkerFailed as failure:
        if failure.status == Status.TIMEOUT:
            raise
        return _run_pairs(a, b, timing, question, f"The two could not share the device. {failure}")


def _run_pairs(
    a: WorkerFactory, b: WorkerFactory, timing: Timing, question: StoppingRule, unpaired_because: str | None
) -> Pairing:
    least = LEAST_COMPILED_PAIRS if a.is_compiled or b.is_compiled else LEAST_PAIRS
    end, durations = time.monotonic() + _FOR_ALL * timing.budget_s, []
    pairs: list[Pair] = []
    ratio = None
    while ratio is None:
        began = time.monotonic()
        pair, work = (_one_by_one if unpaired_because else _side_by_side)((a, b), len(pairs), timing, least)
        pairs.append(replace(pair, typical=pair.typical / work, total=pair.total / work) if question.per_work else pair)
        durations.append(time.monotonic() - began)
        if timing.processes != "auto":
            ratio = question.last_answer(pairs, has_looked=False) if len(pairs) == timing.processes else None
        elif len(pairs) == MOST_PAIRS or (len(pairs) >= least and time.monotonic() + max(durations[-2:]) > end):
            ratio = question.last_answer(pairs)
        else:
            ratio = question.early_answer(pairs, timing.target)
    return Pairing(ratio, pairs, unpaired_because, a.centre)


def _open(stack: ExitStack, subject: WorkerFactory, timing: Timing, load: CoreLoad | None = None) -> _Contestant:
    worker = stack.enter_context(subject.worker("paired", load=load))
    prepared = worker.call(Requests.prepare, subject.build)
    # Both sides go on warming up alike while they take turns, so a short warm-up does.
    brief = timing.model_copy(update={"budget_s": _FOR_WARMING_UP * timing.budget_s})
    step_s, workload = warm_up(worker, prepared, brief).step_s, prepared["workload"]
    is_threaded = prepared["facts"]["threads"] > 1 and not subject.reads_data
    turn_s = _GPU_TURN_S if subject.site.kind.is_accelerator else _THREADED_TURN_S if is_threaded else _CPU_TURN_S
    if is_threaded:
        worker.call(Requests.rest)
    return _Contestant(worker, workload["work"], max(step_s, 1e-6), turn_s, is_threaded, workload["round"])


def in_turn(number: int) -> tuple[int, int]:
    return (1, 0) if number % 2 else (0, 1)


def _side_by_side(
    subjects: tuple[WorkerFactory, WorkerFactory], number: int, timing: Timing, least: int
) -> tuple[Pair, float]:
    """Also returns B's work in a step over A's, which is 1 unless their batch or chunk sizes differ."""
    start, chance = time.monotonic(), random.Random(number)
    with ExitStack() as stack:
        load = subjects[0].load_now() or subjects[1].load_now()
        sides = {side: _open(stack, subjects[side], timing, load) for side in in_turn(number)}
        if any(side.worker.call(Requests.is_crowded) for side in sides.values()):
            raise WorkerFailed(Status.OOM, "Together they leave so little memory that cuDNN may take slower plans.")
        iterations = None if timing.iterations == "auto" else timing.iterations
        rounds: list[Round] = []
        core = None
        began = time.monotonic()
        # Where starting is slow, pairs are few and long, so that sampling gets at least as much time as starting.
        least_s = min(timing.budget_s / least, max(began - start, timing.budget_s / MOST_PAIRS / 2))

        def wants_round() -> bool:
            if iterations:
                return min(side.taken for side in sides.values()) < iterations
            if not rounds or len(rounds) % 2 or time.monotonic() - began < least_s:
                return True
            spent = (time.monotonic() - start) / timing.budget_s
            if min(side.taken for side in sides.values()) < _STEPS:
                return spent < _FOR_STEPS
            return len(undisturbed(rounds) or rounds) < _ROUNDS and spent < _FOR_ROUNDS

        while wants_round():
            if len(rounds) % 2 == 0:  # Turns vary in length, or every n-th step might always be the one left out.
                is_longer = chance.random() < 0.5
            turns = {}
            for side in in_turn(number + len(rounds)):
                turns[side], core = sides[side].turn(iterations, is_longer, core)
            rounds.append((turns[0], turns[1]))
        return Pair.of_rounds(rounds), sides[1].work / sides[0].work


def _one_by_one(
    subjects: tuple[WorkerFactory, WorkerFactory], number: int, timing: Timing, least: int
) -> tuple[Pair, float]:
    seconds, work = {}, {}
    for place in in_turn(number):
        with ExitStack() as stack:
            side = _open(stack, subjects[place], timing)
            allowed_s = min(timing.budget_s / least / 2, max(_UNPAIRED_S, timing.budget_s / MOST_PAIRS))
            count = (
                min(max(3, int(allowed_s / side.step_s)), 1000) if timing.iterations == "auto" else timing.iterations
            )
            in_whole_rounds = math.ceil(count / side.round) * side.round
            seconds[place] = side.worker.call(Requests.sample, count=in_whole_rounds)["seconds"]["step"]
            work[place] = side.work
    pair = Pair.of_steps([(seconds[0], seconds[1])], (seconds[0], seconds[1]))
    return replace(pair, typical=pair.total) if subjects[0].reads_data else pair, work[1] / work[0]
