"""Sends a call to the program that was proven for its size. This module imports no torch."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from bench_runner.portable.shapes import ShapeRange, size_of
from bench_runner.status import NotFast

Forward = Callable[..., Any]  # of tensors or arrays
_REMEMBERED_SHAPES = 4096


class ByShape:
    """Calls the first program whose range covers the call. Raises NotFast if there is none."""

    def __init__(self, programs: Sequence[tuple[ShapeRange, Forward]]) -> None:
        self._programs = programs
        self._known: dict[tuple[Any, ...], Forward] = {}

    def __call__(self, *inputs: Any) -> Any:
        shapes = tuple([x.shape for x in inputs])
        program = self._known.get(shapes) or self._find(shapes)
        return program(*inputs)

    def _find(self, shapes: tuple[Any, ...]) -> Forward:
        for proven, program in self._programs:
            if proven.covers(shapes):
                if len(self._known) < _REMEMBERED_SHAPES:
                    self._known[shapes] = program
                return program
        ranges = " or ".join(proven.describe() for proven, _ in self._programs)
        raise NotFast(f"The input's shape is not among those that were proven, {ranges}")


class BySize:
    """Calls the last route that starts at or below the call's size. Raises NotFast if that route is None."""

    def __init__(self, routes: dict[int, Forward | None]) -> None:
        """`routes` are in the order of their first sizes, starting at 0."""
        self._first_sizes = list(routes)
        self._forwards = list(routes.values())

    def __call__(self, *inputs: Any) -> Any:
        size = size_of([x.shape for x in inputs])
        forward = self._forwards[bisect_right(self._first_sizes, size) - 1]
        if forward is None:
            raise NotFast("Eager PyTorch is faster at this size", is_by_choice=True)
        return forward(*inputs)
