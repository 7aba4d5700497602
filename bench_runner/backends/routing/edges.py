"""Calls at chosen sizes of one dynamic axis, such as the edges of a range."""

from itertools import product

from bench_runner.backends.workload import Call, Workload
from bench_runner.portable.shapes import ShapeRange

_SMALL = 64  # The other axes are at most this long where they can be, so that the call is quick.
_NEARBY = 64  # sizes to try for one that meets a range's conditions


def real_sizes(workload: Workload, shapes: ShapeRange, axis: str) -> dict[int, Call]:
    """Returns the sizes that the range's real calls have on one axis, in order, each with its smallest call."""
    calls = {}
    for call in sorted(workload.calls, key=lambda call: -call.size):
        sizes = shapes.sizes_in(call.shapes)
        if sizes and shapes.covers(call.shapes):
            calls[sizes[axis]] = call
    return dict(sorted(calls.items()))


def call_with(workload: Workload, shapes: ShapeRange, axis: str, size: int) -> Call | None:
    """Returns a call within the range that has this size on one axis, and a real one if there is any."""
    real = real_sizes(workload, shapes, axis)
    if size in real:
        return real[size]
    choices = [[size] if name == axis else _small_sizes(workload, shapes, name) for name in shapes.bounds]
    for sizes in product(*choices):
        wanted = shapes.shapes_at(dict(zip(shapes.bounds, sizes, strict=True)))
        if shapes.covers(wanted):
            return workload.example.resized(wanted)
    return None


def _small_sizes(workload: Workload, shapes: ShapeRange, axis: str) -> list[int]:
    least, _ = shapes.bounds[axis]
    smallest_real = next(iter(real_sizes(workload, shapes, axis)), least)
    return [max(least, min(smallest_real, _SMALL)), smallest_real]


def call_near(workload: Workload, shapes: ShapeRange, axis: str, size: int, step: int) -> tuple[int, Call] | None:
    """Returns the first size from this one on, in steps of 1 or -1, that meets the conditions, with its call."""
    for nearby in range(size, size + step * _NEARBY, step):
        call = call_with(workload, shapes, axis, nearby)
        if call:
            return nearby, call
    return None


def edge_calls(workload: Workload, shapes: ShapeRange) -> list[Call]:
    """Returns a call at the least and at the most of each dynamic axis."""
    calls = {}
    for axis, bounds in shapes.bounds.items():
        for size in bounds:
            call = call_with(workload, shapes, axis, size)
            if call:
                calls[repr(call.shapes)] = call
    return list(calls.values())
