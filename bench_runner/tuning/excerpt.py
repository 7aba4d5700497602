"""Finds the shortest excerpt of a song that costs as much a second as all of it.

A track costs a whole number of chunks, so on a few seconds a lower overlap can seem to gain nothing, or a third.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.benchmarks.spec import MOST_SHIFT_S

_GRAIN_S = 0.1  # Lengths are tried in these steps.
_MOST_EXCESS = 0.08  # of each tiling
_MOST_BIAS = 0.03  # between two tilings


@dataclass(frozen=True)
class Tiling:
    """How a track is cut into batches of chunks."""

    chunk_s: float
    overlap: float
    batch_size: int
    is_shifted: bool

    def excess(self, length_s: float, shift_s: float) -> float:
        """Returns what a second costs in a track of this length, over what it does in a long one."""
        stride_s = self.chunk_s * (1 - self.overlap)
        padded_s = length_s + shift_s if self.is_shifted else length_s
        chunks = math.ceil(padded_s / stride_s)
        return math.ceil(chunks / self.batch_size) * self.batch_size * stride_s / length_s


def fair_length_s(whole_s: float, tilings: Sequence[Tiling], needs_seams: bool = True) -> float:
    """Returns the shortest length on which each tiling, and their ratio, costs as much a second as on a long song."""
    least_chunks = 2 if needs_seams else 0.5
    least_s = max(tiling.chunk_s for tiling in tilings) * least_chunks
    for grains in range(math.ceil(least_s / _GRAIN_S), int(whole_s / _GRAIN_S)):
        length_s = grains * _GRAIN_S
        if all(_is_fair(tilings, length_s, shift_s) for shift_s in (0, MOST_SHIFT_S)):
            return round(length_s, 1)
    return whole_s


def _is_fair(tilings: Sequence[Tiling], length_s: float, shift_s: float) -> bool:
    excesses = [tiling.excess(length_s, shift_s) for tiling in tilings]
    return max(excesses) <= 1 + _MOST_EXCESS and max(excesses) / min(excesses) <= 1 + _MOST_BIAS
