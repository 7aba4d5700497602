"""How much of a song stands for all of it.

A track costs a whole number of chunks, so on a few seconds a lower overlap can seem to gain nothing, or a third.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.benchmarks.spec import MOST_SHIFT_S

_GRAIN_S = 0.1
_EACH_WITHIN, _RATIO_WITHIN = 0.08, 0.03


@dataclass(frozen=True)
class Tiling:
    chunk_s: float
    overlap: float
    batch_size: int
    is_shifted: bool

    def excess(self, length_s: float, lead_s: float) -> float:
        """What a second costs in a track of this length, over what it does in a long one."""
        stride_s = self.chunk_s * (1 - self.overlap)
        chunks = math.ceil((length_s + lead_s * self.is_shifted) / stride_s)
        return math.ceil(chunks / self.batch_size) * self.batch_size * stride_s / length_s


def fair_length_s(whole_s: float, tilings: Sequence[Tiling], needs_seams: bool = True) -> float:
    """The shortest on which each tiling, and their ratio, costs as much a second as on a long song."""
    least_s = max(one.chunk_s for one in tilings) * (2 if needs_seams else 0.5)
    for grains in range(math.ceil(least_s / _GRAIN_S), int(whole_s / _GRAIN_S)):
        if all(_is_fair([one.excess(grains * _GRAIN_S, lead_s) for one in tilings]) for lead_s in (0, MOST_SHIFT_S)):
            return round(grains * _GRAIN_S, 1)
    return whole_s


def _is_fair(excesses: Sequence[float]) -> bool:
    return max(excesses) <= 1 + _EACH_WITHIN and max(excesses) / min(excesses) <= 1 + _RATIO_WITHIN
