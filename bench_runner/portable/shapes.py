"""The shapes of input that a program holds for. This module imports no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

Shapes = Sequence[Sequence[int]]  # of each of a call's tensors
Sizes = Mapping[str, int]  # of the dynamic axes, by their names
_IN_CONDITIONS = {"__builtins__": {}, "math": math, "min": min, "max": max, "abs": abs, "round": round}


def size_of(shapes: Shapes) -> int:
    """Returns a call's size: the number of values in its largest tensor, such as the tokens of a padded batch."""
    return max(map(math.prod, shapes), default=0)


@dataclass(frozen=True)
class ShapeRange:
    """For each tensor of a call, the size of each axis, or the name of a dynamic one. Axes of one name are equal."""

    axes: tuple[tuple[int | str, ...], ...]
    bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the least and the most, both included
    conditions: tuple[str, ...] = ()  # Python expressions of the names, such as `size_1 % 32 == 0`

    @classmethod
    def around(cls, calls: Sequence[Shapes]) -> Self:
        """Returns the smallest range that covers these calls, whose tensors must agree in number and rank."""
        names: dict[tuple[int, ...], str] = {}

        def axis_of(sizes: tuple[int, ...]) -> int | str:
            if len(set(sizes)) == 1:
                return sizes[0]
            return names.setdefault(sizes, f"size_{len(names)}")

        axes = tuple(tuple(map(axis_of, zip(*shapes, strict=True))) for shapes in zip(*calls, strict=True))
        return cls(axes, {name: (min(sizes), max(sizes)) for sizes, name in names.items()})

    @property
    def is_fixed(self) -> bool:
        return not self.bounds

    def sizes_in(self, shapes: Shapes) -> dict[str, int] | None:
        """Returns the sizes of a call's dynamic axes, within the bounds or not. None if the call has another form."""
        if len(shapes) != len(self.axes):
            return None
        sizes: dict[str, int] = {}
        for axes, shape in zip(self.axes, shapes, strict=True):
            if len(axes) != len(shape):
                return None
            for axis, size in zip(axes, shape, strict=True):
                expected = sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                if size != expected:
                    return None
        return sizes

    def shapes_at(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes) for axes in self.axes]

    def covers(self, shapes: Shapes) -> bool:
        sizes = self.sizes_in(shapes)
        if sizes is None:
            return False
        for name, (least, most) in self.bounds.items():
            if not least <= sizes[name] <= most:
                return False
        return not self.conditions or bool(eval(self._condition, _IN_CONDITIONS, sizes))

    def with_bounds(self, name: str, least: int, most: int) -> Self:
        return replace(self, bounds={**self.bounds, name: (least, most)})

    def describe(self) -> str:
        """Returns the range as text, such as `[1..32, 1..256] and [1..32]`."""

        def shown(axis: int | str) -> str:
            if isinstance(axis, int):
                return str(axis)
            least, most = self.bounds[axis]
            return f"{least}..{most}"

        return " and ".join(dict.fromkeys(f"[{', '.join(map(shown, axes))}]" for axes in self.axes))

    @cached_property
    def _condition(self) -> Any:
        return compile(" and ".join(f"({condition})" for condition in self.conditions), "<shapes>", "eval")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.axes, self.bounds, self.conditions)  # Compiled code has no pickle.
