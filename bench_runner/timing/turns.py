"""What the turns of one pair of processes say, without the time that other programs took from them.

Which steps count goes by the kernel's account of waiting alone, and never by which side was faster.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench_runner.protocol import TimedBlock
from bench_runner.timing.call_mix import CallMix, CallTimes

Turn = list[TimedBlock]
Round = tuple[Turn, Turn]  # A's and B's
_Steps = tuple[list[float], list[float]]  # the seconds of A's steps and of B's
_MOST_DOUBT = 0.02  # of a block's time, above which it is dropped
_LEAST_KEPT = 0.15  # of each side's blocks. With fewer, waiting is how these programs run here.
_SHORTEST_S = 1e-9


@dataclass(frozen=True)
class PairedCalls:
    """The times of a replay's calls in one process of A and one of B."""

    mix: CallMix
    times: tuple[CallTimes, CallTimes]


@dataclass(frozen=True)
class Pair:
    """What one process of A and one of B gave. The ratios are B's time over A's."""

    typical: float  # from the median of the rounds, which a burst of noise leaves alone
    total: float  # from all the time, which a few slow steps also move
    seconds: _Steps  # as the clock gave them
    counted: _Steps  # those that the ratios rest on
    calls: PairedCalls | None = None  # in a replay
    notes: tuple[str, ...] = ()  # on what the ratios do not show

    @classmethod
    def of_steps(cls, rounds: Sequence[_Steps], seconds: _Steps) -> "Pair":
        """`rounds` has the steps that count, round by round."""
        counted = _joined(rounds)
        logs = [math.log(_over(statistics.median(b), statistics.median(a))) for a, b in rounds]
        total = _over(statistics.fmean(counted[1]), statistics.fmean(counted[0]))
        return cls(typical=math.exp(statistics.median(logs)), total=total, seconds=seconds, counted=counted)

    @classmethod
    def of_means(cls, seconds: _Steps, notes: Sequence[str] = ()) -> "Pair":
        """Goes by the mean step alone. Behind a loader's queue, most steps may not wait while a few wait long."""
        total = _over(statistics.fmean(seconds[1]), statistics.fmean(seconds[0]))
        return cls(typical=total, total=total, seconds=seconds, counted=seconds, notes=tuple(notes))

    @classmethod
    def of_rounds(cls, rounds: Sequence[Round]) -> "Pair":
        """Counts the undisturbed steps, or all of them as timed if the kernel's account cannot be used."""
        timed = [(_as_timed(a), _as_timed(b)) for a, b in rounds]
        return cls.of_steps(undisturbed(rounds) or timed, _joined(timed))

    @classmethod
    def of_calls(cls, calls: PairedCalls, passes: _Steps) -> "Pair":
        """`passes` has the totals of each side's passes."""
        of_a, of_b = (sum(calls.mix.typical_times([times])) for times in calls.times)
        total = _over(statistics.fmean(passes[1]), statistics.fmean(passes[0]))
        return cls(typical=_over(of_b, of_a), total=total, seconds=passes, counted=passes, calls=calls)

    @property
    def disturbed_share(self) -> float:
        """The share of the time that was dropped or taken off."""
        counted_s = sum(sum(steps) for steps in self.counted)
        timed_s = sum(sum(steps) for steps in self.seconds)
        return 1 - _over(counted_s, timed_s)


def on_common_calls(pairs: list[Pair]) -> list[Pair]:
    """Returns a replay's pairs with ratios that differ only as their processes do, and not by the calls that they took.

    Their mean is the ratio of all calls that any pair took. Their spread is that on the calls that every pair took.
    """
    paired = [pair.calls for pair in pairs if pair.calls]
    taken = [set(calls.times[0]) for calls in paired]
    if len(paired) < len(pairs) or all(indices == taken[0] for indices in taken):
        return pairs
    common = set.intersection(*taken)

    def ratio_of(group: Sequence[PairedCalls], indices: set[int]) -> float:
        totals = []
        for side in (0, 1):
            times = (
                {index: calls.times[side][index] for index in indices & calls.times[side].keys()} for calls in group
            )
            totals.append(sum(group[0].mix.typical_times(times)))
        return _over(totals[1], totals[0])

    ratios = [ratio_of([calls], common) for calls in paired]
    scale = ratio_of(paired, set.union(*taken)) / statistics.geometric_mean(ratios)
    return [
        replace(pair, typical=scale * ratio, total=scale * ratio) for pair, ratio in zip(pairs, ratios, strict=True)
    ]


def undisturbed(rounds: Sequence[Round]) -> list[_Steps]:
    """Returns each round's steps without their waits, or nothing if the kernel's account cannot be used.

    A round in which one side keeps no step is joined with the next.
    """
    for side in (0, 1):
        blocks = [block for turns in rounds for block in turns[side]]
        if any(block["crowds_itself"] for block in blocks):
            return []  # Its waiting is then a cost of its own.
        if sum(_is_kept(block) for block in blocks) < _LEAST_KEPT * len(blocks):
            return []

    complete: list[_Steps] = []
    pending: _Steps = ([], [])
    for turns in rounds:
        for steps, turn in zip(pending, turns, strict=True):
            steps.extend(step for block in turn if _is_kept(block) for step in _without_wait(block))
        if all(pending):
            complete.append(pending)
            pending = ([], [])
    return complete


def _is_kept(block: TimedBlock) -> bool:
    running_s = sum(block["seconds"]) - block["lost_s"]
    return running_s > 0 and block["doubt_s"] <= _MOST_DOUBT * running_s


def _without_wait(block: TimedBlock) -> list[float]:
    """It is not known which of several short steps the wait fell into, so they then share what is left."""
    seconds = block["seconds"]
    if not block["lost_s"]:
        return seconds
    return [(sum(seconds) - block["lost_s"]) / len(seconds)] * len(seconds)


def _as_timed(turn: Turn) -> list[float]:
    return [step for block in turn for step in block["seconds"]]


def _joined(rounds: Sequence[_Steps]) -> _Steps:
    of_a = [step for a, _ in rounds for step in a]
    of_b = [step for _, b in rounds for step in b]
    return of_a, of_b


def _over(b: float, a: float) -> float:
    return max(b, _SHORTEST_S) / max(a, _SHORTEST_S)
