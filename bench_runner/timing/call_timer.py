"""Times a replay call by call, in one worker or in two that are interleaved.

A back end may pay for each shape that is new to it, and a user's next input brings a new shape about as often as the
mix has shapes that occur only once. So such a call is timed only the first time that a process makes it. A call whose
shape recurs is timed once the process has met that shape.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench_runner.config.config import Timing
from bench_runner.protocol import FirstStepReport, Requests, TimedBlock
from bench_runner.run.workers.client import Client
from bench_runner.timing.call_mix import CallMix, CallTimes
from bench_runner.timing.sampling import LEAST_PROCESSES, WarmUp

_TURN_S = 0.05  # of the calls that one side makes before the other makes them
_SHORT_CALL_S = 0.005  # Below this, a turn's first call pays noticeably for the other worker's use of the caches.
_WARMING_S = 0.025
_MOST_WARMING_CALLS = 10
_MOST_PASSES = 100


@dataclass(frozen=True)
class Effort:
    """How long one process, or both of a pair together, makes calls."""

    least_s: float  # Shorter passes are repeated.
    allowed_s: float  # Where a pass takes longer, the first processes share its calls out among them.
    may_skip: bool  # Then each stops once that time is spent, and some calls may be timed by none.


class CallTimer:
    """Has one worker make calls, and keeps their times."""

    def __init__(self, worker: Client, prepared: FirstStepReport, timing: Timing, is_paired: bool = False) -> None:
        """Warms the worker up, on the call of its first steps and on the smallest."""
        self.mix = CallMix(prepared["work_sizes"]["calls"])
        self.times: CallTimes = defaultdict(list)
        self.counters: Counter[str] = Counter()
        self.spent_s = 0.0  # in all calls since the warm-up, timed or not
        self.recompiling_s = 0.0
        self.passes = 0
        self._worker = worker
        self._is_paired = is_paired
        self._rests = is_paired and prepared["facts"]["threads"] > 1
        self._core: int | None = None
        self._seen: set[int] = set()  # the kinds of shape that the worker has met
        self._timed_once: set[int] = set()
        self._smallest = self.mix.ranked[0]
        self.warm_up = self._warm_up(prepared, timing)

    def _warm_up(self, prepared: FirstStepReport, timing: Timing) -> WarmUp:
        first = prepared["work_sizes"]["brief_call"]
        self._seen.add(self.mix.calls[first]["kind"])
        settling = prepared["settling_steps"]
        of_first = prepared["first_steps"] + self._run([first] * (settling - len(prepared["first_steps"])))
        of_smallest = self._run([self._smallest])
        while sum(of_smallest[1:]) + of_smallest[-1] < _WARMING_S and len(of_smallest) < _MOST_WARMING_CALLS:
            of_smallest += self._run([self._smallest])
        if timing.warmup != "auto":
            self._run(list(range(len(self.mix.calls))) * (timing.warmup - 1))
        self.expected_s = self.mix.completed({first: min(of_first), self._smallest: min(of_smallest)})
        self.counters.clear()
        self.spent_s = 0.0
        return WarmUp.of(of_first)

    def take(self, indices: Sequence[int], core: int | None = None) -> int | None:
        """Times these calls on that core, and returns the core for the next turn."""
        self._core = core
        untimed = []
        if self._is_paired and self.expected_s[indices[0]] < _SHORT_CALL_S:
            untimed.append(self._smallest)
        for index in indices:
            kind = self.mix.calls[index]["kind"]
            if kind in self._seen:
                continue
            if index in self.mix.with_rare_shape:
                self._timed_once.add(index)
            else:
                untimed.append(index)
            self._seen.add(kind)
        seconds = self._run([*untimed, *indices])
        for index, time_s in zip(indices, seconds[len(untimed) :], strict=True):
            self.times[index].append(time_s)
        return self._core

    def can_repeat(self, index: int) -> bool:
        return index not in self._timed_once

    def pass_times(self) -> list[float]:
        """Returns the total of each pass. A call that was timed only once has that time in all of them."""
        totals = []
        for number in range(self.passes):
            in_pass = {index: seconds[min(number, len(seconds) - 1)] for index, seconds in self.times.items()}
            totals.append(sum(self.mix.completed(in_pass)))
        return totals

    def _run(self, indices: list[int]) -> list[float]:
        """Returns the seconds of these calls. They are made again if one made torch compile, a cost of set-up."""
        if not indices:
            return []
        reply = self._worker.call(Requests.time_calls, indices, self._core)
        if reply["counters"].get("recompiles"):
            with_compiling_s = sum(block["seconds"][0] for block in reply["stretches"])
            reply = self._worker.call(Requests.time_calls, indices, self._core)
            self.recompiling_s += max(0.0, with_compiling_s - sum(block["seconds"][0] for block in reply["stretches"]))
        if self._rests:
            self._worker.call(Requests.rest)
        self._core = reply["core"]
        self._seen.update(self.mix.calls[index]["kind"] for index in indices)
        self.counters.update(reply["counters"])
        self.spent_s += sum(block["seconds"][0] for block in reply["stretches"])
        return list(map(_without_wait, reply["stretches"]))


def _without_wait(block: TimedBlock) -> float:
    """Returns a call's time, less what other programs are known to have taken of it."""
    (seconds,) = block["seconds"]
    if block["crowds_itself"] or block["lost_s"] >= seconds:
        return seconds
    return seconds - block["lost_s"]


def time_passes(timers: Sequence[CallTimer], number: int, timing: Timing, effort: Effort) -> None:
    """Times the calls in the process, or the pair of processes, with that number."""
    mix = timers[0].mix
    parts = LEAST_PROCESSES
    if timing.processes != "auto":
        parts = min(parts, timing.processes)
    order, needed = mix.order(number % parts, parts, takes_whole_part=not effort.may_skip)
    if timing.iterations != "auto":
        needed = len(order)
    turns = number
    core = None

    def spent_s() -> float:
        return sum(timer.spent_s for timer in timers)

    def take_turn(indices: list[int]) -> None:
        nonlocal turns, core
        for timer in reversed(timers) if turns % 2 else timers:
            core = timer.take(indices, core)
        turns += 1

    taken = 0
    for indices in _turns(order, timers):
        take_turn(indices)
        taken += len(indices)
        if taken >= needed and spent_s() >= effort.allowed_s:
            break

    repeatable = [index for index in order[:taken] if all(timer.can_repeat(index) for timer in timers)]
    passes = 1

    def wants_pass() -> bool:
        if timing.iterations != "auto":
            return passes < timing.iterations
        is_short = spent_s() < min(effort.allowed_s, effort.least_s)
        return bool(repeatable) and is_short and passes < _MOST_PASSES

    while wants_pass():
        for indices in _turns(repeatable, timers):
            take_turn(indices)
        passes += 1
    for timer in timers:
        timer.passes = passes


def _turns(order: Sequence[int], timers: Sequence[CallTimer]) -> Iterator[list[int]]:
    """Yields the calls of each turn: one long call, or a few short ones."""
    indices: list[int] = []
    expected_s = 0.0
    for index in order:
        indices.append(index)
        expected_s += max(timer.expected_s[index] for timer in timers)
        if expected_s >= _TURN_S:
            yield indices
            indices = []
            expected_s = 0.0
    if indices:
        yield indices
