"""Fits a curve to one block's bytes at a few small sizes, and follows it to a large size."""

import math
from itertools import pairwise
from typing import NamedTuple

# How far the middle probe may lie off a curve, as a share of the whole rise.
_EXACT_MISS = 1e-6
_NEAR_MISS = 0.05
_MOST_AXES = 4  # of one tensor, that grow with the same size

Series = tuple[tuple[float, int], ...]  # a block's bytes at each size, the smallest size first


class Growth(NamedTuple):
    """A block's predicted bytes."""

    estimate: float
    least: float
    most: float


def follows_a_law(series: Series, degree: int) -> bool:
    """Whether a curve goes through every probe. An input grows with the size to the power of `degree`."""
    _, miss = _best_power(series, degree)
    return miss < _EXACT_MISS


def grow(series: Series, size: float, degree: int, is_chunk: bool) -> Growth:
    """Returns a block's bytes at that size. The less its probes follow a law, the wider is the range."""
    first_size, first_bytes = series[0]
    last_size, last_bytes = series[-1]
    all_bytes = [count for _, count in series]
    like_the_input = last_bytes * (size / last_size) ** degree
    if len(series) == 1:
        return Growth(last_bytes, min(last_bytes, like_the_input), max(last_bytes, like_the_input))
    if min(all_bytes) == max(all_bytes):
        return Growth(last_bytes, last_bytes, last_bytes)
    if last_bytes <= first_bytes:
        return Growth(last_bytes, 0, max(all_bytes))
    if any(later <= earlier for earlier, later in pairwise(all_bytes)):  # It jumps, as a kernel's scratch memory does.
        return Growth(last_bytes, 0, like_the_input)

    power, miss = _best_power(series, degree)
    estimate = _curve(series, power, size)
    if miss < _EXACT_MISS:
        return Growth(estimate, estimate, estimate)
    if is_chunk and miss < _NEAR_MISS and len(series) > 2:  # Strides round a length.
        alternatives = [_parabola(series, size)]
    else:
        alternatives = [_curve(series, 1, size), like_the_input, _steepest(series, size)]
    if miss > _NEAR_MISS and last_bytes < first_bytes * (last_size / first_size) ** (degree + 0.5):
        estimate = _curve(series, 1, size)
    return Growth(estimate, max(0, min(estimate, *alternatives)), max(estimate, *alternatives))


def _curve(series: Series, power: int, size: float) -> float:
    """Returns the bytes on the curve through the first and the last probe.

    A tensor's dimensions are linear in the size, so some root of its bytes is too.
    """
    first_size, first_bytes = series[0]
    last_size, last_bytes = series[-1]
    first_root = first_bytes ** (1 / power)
    last_root = last_bytes ** (1 / power)
    root = first_root + (last_root - first_root) * (size - first_size) / (last_size - first_size)
    return float(max(0, root) ** power)


def _best_power(series: Series, degree: int) -> tuple[int, float]:
    """Returns the best curve's power, and how far that misses a probe it was not fitted to, as a share of the rise."""
    first_size, first_bytes = series[0]
    last_size, last_bytes = series[-1]
    rise = last_bytes - first_bytes
    if rise <= 0:
        is_constant = all(count == first_bytes for _, count in series)
        if is_constant:
            return 1, 0.0
        return 1, math.inf

    def miss(power: int) -> float:
        if len(series) == 2:  # A pure power needs only one probe to be fitted.
            return abs(first_bytes * (last_size / first_size) ** power - last_bytes) / rise
        return max(abs(_curve(series, power, size) - count) for size, count in series) / rise

    power = min(range(1, _MOST_AXES * degree + 1), key=miss)
    return power, miss(power)


def _steepest(series: Series, size: float) -> float:
    """Returns the bytes of a block that goes on with the next whole power above that of its last two probes."""
    previous_size, previous_bytes = series[-2]
    last_size, last_bytes = series[-1]
    power = math.log(last_bytes / max(1, previous_bytes)) / math.log(last_size / previous_size)
    return float(last_bytes * (size / last_size) ** math.ceil(power - _EXACT_MISS))


def _parabola(series: Series, size: float) -> float:
    """Returns the bytes on the parabola through the last three probes, by Lagrange's formula."""
    points = series[-3:]
    total = 0.0
    for probed_size, count in points:
        other_sizes = [other for other, _ in points if other != probed_size]
        total += count * math.prod((size - other) / (probed_size - other) for other in other_sizes)
    return total
