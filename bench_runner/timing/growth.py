"""Tells a step that keeps getting slower from one that is merely noisy."""

import statistics
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

_BLOCKS = 8
_LEAST_IN_A_HALF = 0.15  # of the whole rise


class _Evidence(NamedTuple):
    """What each process must show."""

    rising_pairs: int  # of the 28 pairs of blocks, those in which the later one is slower
    factor: float  # the last block's time over the first's


_IN_SEVERAL_PROCESSES = _Evidence(rising_pairs=23, factor=1.1)
_IN_FEW_PROCESSES = _Evidence(rising_pairs=27, factor=1.5)


def keeps_slowing(processes: Sequence[Sequence[float]]) -> bool:
    """Whether the steps get slower within every process.

    A machine's drift does not start anew with each process, as a model's cache does.
    """
    evidence = _IN_SEVERAL_PROCESSES if len(processes) >= 3 else _IN_FEW_PROCESSES
    return all(len(seconds) >= _BLOCKS and _slows(seconds, evidence) for seconds in processes)


def _slows(seconds: Sequence[float], evidence: _Evidence) -> bool:
    size = len(seconds) // _BLOCKS
    blocks = [statistics.median(seconds[number * size : (number + 1) * size]) for number in range(_BLOCKS)]
    rise = blocks[-1] - blocks[0]
    # A machine that changes its speed once rises in one half only.
    both_halves_rise = min(blocks[3] - blocks[0], blocks[-1] - blocks[4]) > _LEAST_IN_A_HALF * rise
    is_ordered = sum(earlier < later for earlier, later in combinations(blocks, 2)) >= evidence.rising_pairs
    return is_ordered and both_halves_rise and blocks[-1] > evidence.factor * blocks[0]
