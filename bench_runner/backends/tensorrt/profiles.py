"""Chooses an engine's optimization profiles. This module imports neither TensorRT nor torch.

TensorRT picks its kernels for a profile's one typical size. Far from that size they can be slower than PyTorch's, so
a wide workload gets several profiles. Together they cover the whole range.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.portable.shapes import ShapeRange, Shapes, Sizes, size_of

_WIDEST = 4  # the ratio of the largest call to the smallest that one profile serves well
_MOST_PROFILES = 4  # Each takes about as long to build as an engine, and holds its own activations.
_IN_AXES = {"__builtins__": {}, "math": math, "min": min, "max": max, "abs": abs, "round": round}


@dataclass(frozen=True)
class Profile:
    """The sizes of the dynamic axes, as TensorRT's `min`, `opt` and `max`."""

    least: Sizes
    typical: Sizes
    most: Sizes

    def limits_of(self, shape: Sequence[int | str]) -> list[tuple[int, ...]]:
        """Returns the least, the typical and the greatest shape of a part's input, whose axes are expressions."""
        least, typical, most = (_evaluated(shape, sizes) for sizes in (self.least, self.typical, self.most))
        return [tuple(map(min, least, typical, most)), typical, tuple(map(max, least, typical, most))]


@dataclass(frozen=True)
class _Region:
    """A part of the range, and the sizes of the real calls in it."""

    shapes: ShapeRange
    calls: list[Sizes]  # the smallest first

    @property
    def spread(self) -> float:
        smallest = size_of(self.shapes.shapes_at(self.calls[0]))
        largest = size_of(self.shapes.shapes_at(self.calls[-1]))
        return largest / max(smallest, 1)

    def halves(self) -> list["_Region"]:
        """Cuts along the axis in which the calls differ most, at the geometric mean of their extremes."""
        sizes = {name: sorted(call[name] for call in self.calls) for name in self.shapes.bounds}
        name = max(sizes, key=lambda name: sizes[name][-1] / max(sizes[name][0], 1))
        middle = math.isqrt(sizes[name][0] * sizes[name][-1])
        least, most = self.shapes.bounds[name]
        lower = [call for call in self.calls if call[name] <= middle]
        upper = [call for call in self.calls if call[name] > middle]
        return [
            _Region(self.shapes.with_bounds(name, least, middle), lower),
            _Region(self.shapes.with_bounds(name, middle + 1, most), upper),
        ]

    def profile(self) -> Profile:
        """TensorRT builds at a profile's limits too, so those must be sizes that the graph's conditions allow."""
        typical = self.calls[(len(self.calls) - 1) // 2]
        least = dict(typical)
        most = dict(typical)
        for name, (low, high) in self.shapes.bounds.items():
            least[name] = self._first_allowed(least, name, range(low, typical[name] + 1))
            most[name] = self._first_allowed(most, name, range(high, typical[name] - 1, -1))
        return Profile(least, typical, most)

    def _first_allowed(self, sizes: Sizes, name: str, candidates: range) -> int:
        return next(size for size in candidates if self.shapes.covers(self.shapes.shapes_at({**sizes, name: size})))


def profiles_for(shapes: ShapeRange, calls: Sequence[Shapes]) -> list[Profile]:
    """Returns the profiles for a range and its real calls."""
    covered = sorted(filter(shapes.covers, calls), key=size_of)
    if not covered:
        covered = [shapes.shapes_at({name: most for name, (_, most) in shapes.bounds.items()})]
    regions = [_Region(shapes, [shapes.sizes_in(call) or {} for call in covered])]
    while len(regions) < _MOST_PROFILES:
        widest = max(regions, key=lambda region: region.spread)
        if widest.spread <= _WIDEST:
            break
        place = regions.index(widest)
        regions[place : place + 1] = widest.halves()
    return [region.profile() for region in regions]


def _evaluated(shape: Sequence[int | str], sizes: Sizes) -> tuple[int, ...]:
    return tuple(int(eval(str(axis), _IN_AXES, sizes)) for axis in shape)
