"""Chooses the short chunks whose probes predict a long one."""

import math
from collections.abc import Iterator

from bench_runner.protocol import Extent

Sides = tuple[int, ...]  # of a chunk: a length, or a height and a width
Ladder = list[Sides]  # chunks in equal steps, the shortest first

_IMAGE_STEP = 32
_AUDIO_STEP = 4096
_SPEECH_STEP_S = 0.4
_LEAST_STEP = 16
_MOST_STEP = 4096
_COARSENINGS = (1, 4, 8)  # multiples of the step, to try in turn
_RUNGS = 3


def ladders_below(extent: Extent, is_separator: bool, coarsest_first: bool) -> Iterator[Ladder]:
    """Yields the ladders to try in turn, none of which reaches beyond half of the real chunk.

    Each rung is a whole number of strides below the real chunk, so that every layer rounds them alike.
    """
    sides = extent["sides"]
    if not sides:
        return
    shortest = min(sides)
    finest_step, steps_to_first_rung = _finest_step(extent, is_separator)
    stride = extent["stride"]
    if finest_step % stride:
        finest_step = stride * 2 ** max(0, round(math.log2(finest_step / stride)))
    for coarsening in sorted(_COARSENINGS, reverse=coarsest_first):
        step = finest_step * coarsening
        first_rung = steps_to_first_rung * step + shortest % step
        rungs = [first_rung + number * step for number in range(_RUNGS)]
        if 2 * rungs[-1] <= shortest:
            yield [tuple(_in_proportion(rung, side, shortest, step) for side in sides) for rung in rungs]


def _finest_step(extent: Extent, is_separator: bool) -> tuple[int, int]:
    """Returns the step that suits the kind of input, and how many of those the shortest probe is long."""
    if extent["chunk_axes"] > 1:
        return _IMAGE_STEP, 2
    if extent["sample_rate"] and is_separator:
        return _AUDIO_STEP, 1
    if extent["sample_rate"]:
        return round(_SPEECH_STEP_S * extent["sample_rate"]), 2
    power_of_two = 2 ** (min(extent["sides"]) // 32).bit_length() // 2  # the largest within a 32nd of the chunk
    return min(max(_LEAST_STEP, power_of_two), _MOST_STEP), 2


def _in_proportion(rung: int, side: int, shortest: int, step: int) -> int:
    """Returns a side of the chunk whose shortest side has shrunk to `rung`."""
    if side == shortest:
        return rung
    return round(rung * side / shortest / step) * step
