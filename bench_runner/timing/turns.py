"""What the turns of one pair of processes say, without the time that other programs took from them.

Which steps count goes by the kernel's account of waiting alone, and never by which side was faster.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.protocol import TimedBlock

Turn = list[TimedBlock]
Round = tuple[Turn, Turn]  # A's and B's
_Steps = tuple[list[float], list[float]]
_DOUBT = 0.02  # of a stretch, above which it is dropped
_LEAST_KEPT = 0.15  # of each side's stretches. With fewer, waiting is how these programs run here.
_SHORTEST_S = 1e-9


@dataclass(frozen=True)
class Pair:
    """Its ratios are B's time over A's."""

    typical: float  # from the median of the rounds, which a burst of noise leaves alone
    total: float  # from all the time, which a few slow steps also move
    seconds: _Steps  # as the clock gave them
    counted: _Steps  # those that the ratios rest on

    @classmethod
    def of_steps(cls, rounds: Sequence[_Steps], seconds: _Steps) -> "Pair":
        counted = [step for a, _ in rounds for step in a], [step for _, b in rounds for step in b]
        logs = [math.log(_over(statistics.median(b), statistics.median(a))) for a, b in rounds]
        total = _over(statistics.fmean(counted[1]), statistics.fmean(counted[0]))
        return cls(math.exp(statistics.median(logs)), total, seconds, counted)

    @classmethod
    def of_rounds(cls, rounds: Sequence[Round]) -> "Pair":
        timed = [(_as_timed(a), _as_timed(b)) for a, b in rounds]
        seconds = [step for a, _ in timed for step in a], [step for _, b in timed for step in b]
        return cls.of_steps(undisturbed(rounds) or timed, seconds)

    @property
    def disturbed_share(self) -> float:
        """Of the time, that which was dropped or taken off."""
        return 1 - _over(sum(map(sum, self.counted)), sum(map(sum, self.seconds)))


def undisturbed(rounds: Sequence[Round]) -> list[_Steps]:
    """A round in which one side keeps nothing is joined with the next. Empty if the account cannot be used."""
    sides = [[stretch for one in rounds for stretch in one[side]] for side in (0, 1)]
    if any(stretch["crowds_itself"] for side in sides for stretch in side):
        return []  # Its waiting is then a cost of its own.
    if any(sum(map(_is_kept, side)) < _LEAST_KEPT * len(side) for side in sides):
        return []
    joined: list[_Steps] = [([], [])]
    for one in rounds:
        for steps, turn in zip(joined[-1], one, strict=True):
            steps.extend(step for stretch in filter(_is_kept, turn) for step in _less_its_wait(stretch))
        if all(joined[-1]):
            joined.append(([], []))
    return joined[:-1]


def _is_kept(stretch: TimedBlock) -> bool:
    own_s = sum(stretch["seconds"]) - stretch["lost_s"]
    return own_s > 0 and stretch["doubt_s"] <= _DOUBT * own_s


def _less_its_wait(stretch: TimedBlock) -> list[float]:
    """It is not known which of several short steps the wait fell into, so they then share what is left."""
    seconds, lost_s = stretch["seconds"], stretch["lost_s"]
    return [(sum(seconds) - lost_s) / len(seconds)] * len(seconds) if lost_s else seconds


def _as_timed(turn: Turn) -> list[float]:
    return [step for stretch in turn for step in stretch["seconds"]]


def _over(b: float, a: float) -> float:
    return max(b, _SHORTEST_S) / max(a, _SHORTEST_S)
