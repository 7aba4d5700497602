"""Measures two programs against each other, in pairs of live processes whose steps are interleaved.

A machine's speed drifts over seconds, and only close alternation cancels that. Each pair of processes
gives one ratio, and pairs are added until the stopping rule is met or the budget is spent.
"""

import math
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from bench_runner.config.config import Timing
from bench_runner.core.row import SizeFigures
from bench_runner.protocol import CoreLoad, Requests
from bench_runner.run.workers.client import Client
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.timing.call_timer import CallTimer, Effort, time_passes
from bench_runner.timing.process import warm_up
from bench_runner.timing.sequential import MOST_PAIRS, StoppingRule
from bench_runner.timing.stretches import LoaderSide
from bench_runner.timing.turns import Pair, PairedCalls, Round, Turn, on_common_calls, undisturbed
from bench_runner.timing.verdict import Ratio

LEAST_PAIRS = 4
LEAST_COMPILED_PAIRS = 3
UNEVEN = "Some steps are far slower than the rest,"  # starts a warning

_SHORT_STEP_S = 0.05  # Below this, a turn's first step pays noticeably for the other worker's use of the caches.
_SHORT_PASSES_S = 15  # of both sides of a replay together. A confirming run times every call of such a mix.
_GPU_TURN_S = 0.05
_THREADED_TURN_S = 0.015
_CPU_TURN_S = 0.002
_BLOCK_S = 0.001  # The kernel's account is read no oftener, or reading it would slow short steps.
_WANTED_ROUNDS = 8  # of a pair
_WANTED_STEPS = 20  # of each side of a pair

# Shares of the budget. Processes differ from each other, so many short pairs tell more than a few long ones.
_FOR_STEPS = 1 / 8
_FOR_CALLS = 1 / 3  # of both sides of a replay's pair
_FOR_ROUNDS = 1 / 15
_FOR_WARMING_UP = 1 / 30
_FOR_ALL = 0.97

_UNPAIRED_S = 2.0  # for each process, where the budget allows more than the least pairs
_LEAST_UNPAIRED_STEPS = 3
_MOST_UNPAIRED_STEPS = 1000
_CROWDED = "Together they leave so little memory that cuDNN may take slower plans."
_WHICH_IS_FASTER = StoppingRule()

Factories = tuple[WorkerFactory, WorkerFactory]  # A's and B's


@dataclass(frozen=True)
class Pairing:
    """The result of a paired measurement of B against A."""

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
        """The share of the time that other programs took."""
        return statistics.fmean(pair.disturbed_share for pair in self.pairs)

    @property
    def notes(self) -> list[str]:
        """What the pairs found that the ratio does not show, each once."""
        return list(dict.fromkeys(note for pair in self.pairs for note in pair.notes))

    def time_s(self, side: int) -> float:
        """Returns the time of a step of A (0) or B (1): the mean if the ratio is of all steps together."""
        call_times = self.call_times(side)
        if call_times:
            return sum(call_times)
        centre = self.centre if self.ratio.typical is None else statistics.fmean
        return centre([sample for pair in self.pairs for sample in pair.counted[side]])

    def call_times(self, side: int) -> list[float] | None:
        """Returns the time of each call of A (0) or B (1), if they are replays that were interleaved call by call."""
        paired = [pair.calls for pair in self.pairs if pair.calls]
        if not paired:
            return None
        return paired[0].mix.typical_times(calls.times[side] for calls in paired)

    def by_size(self) -> list[SizeFigures] | None:
        """Returns a replay's figures in each range of sizes, with A as the baseline."""
        calls = self.pairs[0].calls
        times = self.call_times(1)
        if not (calls and times):
            return None
        return calls.mix.by_size(times, baseline_times=self.call_times(0))


@dataclass
class _Side:
    """A worker that has warmed up, and waits for its turns."""

    worker: Client
    work: float  # of a step
    step_s: float
    turn_s: float
    rests: bool  # whether it has threads that must stop spinning before the other side's turn
    timer: CallTimer | None = None  # of a replay
    taken: int = 0  # its timed steps so far

    def turn(self, iterations: int | None, is_longer: bool, core: int | None) -> tuple[Turn, int | None]:
        """Takes one turn on that core. Returns its timed blocks, and the core for the next turn.

        `iterations` is the most steps that this process is to take in all.
        """
        is_short = self.step_s < _SHORT_STEP_S
        count = 1
        if is_short:
            count = max(2, math.ceil(self.turn_s / self.step_s))
            if is_longer:
                count += 1
        if iterations:
            count = min(count, max(1, iterations - self.taken))
        block_size = math.ceil(_BLOCK_S / self.step_s)
        blocks = [min(block_size, count - start) for start in range(0, count, block_size)]
        discarded = [1] if is_short else []  # a step that warms the caches

        timed = self.worker.call(Requests.turn, discarded + blocks, core)
        if self.rests:
            self.worker.call(Requests.rest)
        self.taken += count
        return timed["stretches"][len(discarded) :], timed["core"]


def measure_pairs(a: WorkerFactory, b: WorkerFactory, timing: Timing, rule: StoppingRule = _WHICH_IS_FASTER) -> Pairing:
    """Measures B against A. Where their steps cannot be interleaved, whole processes alternate.

    Raises WorkerFailed if one of the two fails even alone.
    """
    if max(a.ranks, b.ranks) > 1:
        return _run_pairs((a, b), timing, rule, "Several ranks do not take turns.")
    try:
        return _run_pairs((a, b), timing, rule, unpaired_because=None)
    except WorkerFailed as failure:
        if failure.status == Status.TIMEOUT:
            raise
        return _run_pairs((a, b), timing, rule, f"The two could not share the device. {failure}")


def in_turn(number: int) -> tuple[int, int]:
    """Returns the order of the two sides, which is reversed each time."""
    return (1, 0) if number % 2 else (0, 1)


def _run_pairs(factories: Factories, timing: Timing, rule: StoppingRule, unpaired_because: str | None) -> Pairing:
    a, b = factories
    least_pairs = LEAST_COMPILED_PAIRS if a.is_compiled or b.is_compiled else LEAST_PAIRS
    run_pair: Callable[[Factories, int, Timing, int], tuple[Pair, float]] = _interleaved
    if a.reads_data:
        run_pair = partial(_with_loaders, is_interleaved=not unpaired_because)
    elif unpaired_because:
        run_pair = _one_by_one
    deadline = time.monotonic() + _FOR_ALL * timing.budget_s
    durations: list[float] = []
    measured: list[Pair] = []
    pairs: list[Pair] = []
    # Where the number of pairs is not given, it is settled when the time runs out.
    planned = None if timing.processes == "auto" else timing.processes
    looks_early = planned is None
    is_confirming = b.config.verify.stage == "confirm" and planned != 1
    ratio = None
    while ratio is None:
        began = time.monotonic()
        pair, work_ratio = run_pair(factories, len(pairs), timing, least_pairs)
        if rule.per_work:
            pair = replace(pair, typical=pair.typical / work_ratio, total=pair.total / work_ratio)
        measured.append(pair)
        pairs = on_common_calls(list(measured))
        durations.append(time.monotonic() - began)

        has_time_for_another = time.monotonic() + max(durations[-2:]) <= deadline
        if not planned and (len(pairs) == MOST_PAIRS or (len(pairs) >= least_pairs and not has_time_for_another)):
            planned = len(pairs)
        if not planned:
            ratio = rule.early_answer(pairs, timing.target)
        elif is_confirming:
            ratio = rule.confirming_answer(pairs, planned, has_looked=looks_early)
        elif len(pairs) == planned:
            ratio = rule.last_answer(pairs, has_looked=looks_early)
    return Pairing(ratio, pairs, unpaired_because, a.centre)


def _open_side(stack: ExitStack, factory: WorkerFactory, timing: Timing, load: CoreLoad | None = None) -> _Side:
    """Starts a worker that lives as long as the stack, and warms it up."""
    worker = stack.enter_context(factory.worker("paired", load=load))
    prepared = worker.call(Requests.prepare, factory.build)
    # Both sides go on warming up alike during their turns, so a short warm-up does.
    brief = timing.model_copy(update={"budget_s": _FOR_WARMING_UP * timing.budget_s})
    timer = None
    if "calls" in prepared["work_sizes"]:
        timer = CallTimer(worker, prepared, brief, is_paired=True)
        step_s = sum(timer.expected_s)
    else:
        step_s = warm_up(worker, prepared, brief).step_s
    is_threaded = prepared["facts"]["threads"] > 1
    if is_threaded:
        worker.call(Requests.rest)

    if factory.context.kind.is_accelerator:
        turn_s = _GPU_TURN_S
    elif is_threaded:
        turn_s = _THREADED_TURN_S
    else:
        turn_s = _CPU_TURN_S
    return _Side(
        worker=worker,
        work=prepared["work_sizes"]["work"],
        step_s=max(step_s, 1e-6),
        turn_s=turn_s,
        rests=is_threaded,
        timer=timer,
    )


def _interleaved(factories: Factories, number: int, timing: Timing, least_pairs: int) -> tuple[Pair, float]:
    """Measures the pair of that number with both workers alive, in alternating turns.

    Also returns B's work in a step over A's, which is 1 unless their batch or chunk sizes differ.
    """
    start = time.monotonic()
    with ExitStack() as stack:
        load = factories[0].load_now() or factories[1].load_now()
        sides = {index: _open_side(stack, factories[index], timing, load) for index in in_turn(number)}
        if any(side.worker.call(Requests.is_crowded) for side in sides.values()):
            raise WorkerFailed(Status.OOM, _CROWDED)
        iterations = None if timing.iterations == "auto" else timing.iterations
        rounds: list[Round] = []
        sampling_began = time.monotonic()
        # Where starting is slow, pairs are few and long, so that sampling gets at least as much time as starting.
        starting_s = sampling_began - start
        least_s = min(timing.budget_s / least_pairs, max(starting_s, timing.budget_s / MOST_PAIRS / 2))

        of_a = sides[0].timer
        of_b = sides[1].timer
        if of_a and of_b and of_a.mix == of_b.mix:
            stage = factories[1].config.verify.stage
            is_long = sum(of_a.expected_s) + sum(of_b.expected_s) > _SHORT_PASSES_S
            may_skip = stage == "screen" or (stage == "confirm" and is_long)
            effort = Effort(least_s, _FOR_CALLS * timing.budget_s, may_skip)
            time_passes([of_a, of_b], number, timing, effort)
            calls = PairedCalls(of_a.mix, (of_a.times, of_b.times))
            return Pair.of_calls(calls, (of_a.pass_times(), of_b.pass_times())), 1.0

        def wants_round() -> bool:
            steps = min(side.taken for side in sides.values())
            if iterations:
                return steps < iterations
            # Rounds come in twos, so that each side goes first as often.
            if not rounds or len(rounds) % 2 or time.monotonic() - sampling_began < least_s:
                return True
            spent = (time.monotonic() - start) / timing.budget_s
            if steps < _WANTED_STEPS:
                return spent < _FOR_STEPS
            return len(undisturbed(rounds) or rounds) < _WANTED_ROUNDS and spent < _FOR_ROUNDS

        rng = random.Random(number)
        core = None
        while wants_round():
            if len(rounds) % 2 == 0:  # Turns vary in length, or every n-th step might always be the one left out.
                is_longer = rng.random() < 0.5
            turns = {}
            for index in in_turn(number + len(rounds)):
                turns[index], core = sides[index].turn(iterations, is_longer, core)
            rounds.append((turns[0], turns[1]))
        return Pair.of_rounds(rounds), sides[1].work / sides[0].work


def _with_loaders(
    factories: Factories, number: int, timing: Timing, least_pairs: int, is_interleaved: bool
) -> tuple[Pair, float]:
    """Like `_interleaved` or `_one_by_one`, for benchmarks that read data. A turn is one stretch."""
    a, b = factories
    sides = (LoaderSide(a, b, timing, number), LoaderSide(b, a, timing, number))
    if is_interleaved:
        _alternate_stretches(sides, number, timing, least_pairs)
    else:
        for index in in_turn(number):
            with sides[index].running() as side:
                side.take_stretch(_unpaired_steps(side.step_s, timing, least_pairs), core=None)
    pair = Pair.of_means((sides[0].seconds, sides[1].seconds), notes=sides[0].notes + sides[1].notes)
    return pair, sides[1].work / sides[0].work


def _alternate_stretches(sides: tuple[LoaderSide, LoaderSide], number: int, timing: Timing, least_pairs: int) -> None:
    start = time.monotonic()
    with ExitStack() as stack:
        for index in in_turn(number):
            stack.enter_context(sides[index].running())
        if any(side.is_crowded() for side in sides):
            raise WorkerFailed(Status.OOM, _CROWDED)
        # As in `_interleaved`, sampling gets at least as much time as starting, and each side goes first as often.
        began = time.monotonic()
        least_s = min(timing.budget_s / least_pairs, began - start)
        rounds = 0
        core = None
        while rounds < 2 or rounds % 2 or (timing.iterations == "auto" and time.monotonic() - began < least_s):
            for index in in_turn(number + rounds):
                core = sides[index].take_stretch(sides[index].steps_of_turn, core)
            rounds += 1


def _one_by_one(factories: Factories, number: int, timing: Timing, least_pairs: int) -> tuple[Pair, float]:
    """Like `_interleaved`, but each worker takes all of its steps and ends before the other starts."""
    seconds = {}
    work = {}
    for index in in_turn(number):
        with ExitStack() as stack:
            side = _open_side(stack, factories[index], timing)
            count = _unpaired_steps(side.step_s, timing, least_pairs)
            seconds[index] = side.worker.call(Requests.sample, count=count)["seconds"]["step"]
            work[index] = side.work
    both = (seconds[0], seconds[1])
    return Pair.of_steps([both], both), work[1] / work[0]


def _unpaired_steps(step_s: float, timing: Timing, least_pairs: int) -> int:
    """Returns how many steps a worker takes on its own."""
    if timing.iterations != "auto":
        return timing.iterations
    allowed_s = min(timing.budget_s / least_pairs / 2, max(_UNPAIRED_S, timing.budget_s / MOST_PAIRS))
    return min(max(_LEAST_UNPAIRED_STEPS, int(allowed_s / step_s)), _MOST_UNPAIRED_STEPS)
