"""Tells a step that keeps getting slower from one that is merely noisy."""

import statistics
from collections.abc import Sequence
from itertools import combinations

_BLOCKS = 8
# Of the 28 pairs of blocks, those in which the later is slower; and the last block's time over the first's.
_IN_SEVERAL, _IN_FEW = (23, 1.1), (27, 1.5)
_IN_A_HALF = 0.15  # of the whole rise


def keeps_slowing(processes: Sequence[Sequence[float]]) -> bool:
    """A machine's drift does not start anew with each process, as a model's cache does."""
    rising, factor = _IN_SEVERAL if len(processes) >= 3 else _IN_FEW

    def slows(seconds: Sequence[float]) -> bool:
        size = len(seconds) // _BLOCKS
        blocks = [statistics.median(seconds[at * size : (at + 1) * size]) for at in range(_BLOCKS)]
        # A machine that changes its speed once rises in one half only.
        halves_rise = min(blocks[3] - blocks[0], blocks[-1] - blocks[4]) > _IN_A_HALF * (blocks[-1] - blocks[0])
        is_ordered = sum(a < b for a, b in combinations(blocks, 2)) >= rising
        return is_ordered and halves_rise and blocks[-1] > factor * blocks[0]

    return all(len(seconds) >= _BLOCKS and slows(seconds) for seconds in processes)
