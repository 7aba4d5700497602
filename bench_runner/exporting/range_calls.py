"""The calls at the edges of an export's ranges of shapes, and just beyond them."""

from collections.abc import Sequence

from bench_runner.backends.routing.edges import call_near, edge_calls
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.portable.shapes import ShapeRange


def at_edges(calls: Sequence[Inputs], shapes: ShapeRange) -> list[Inputs]:
    """Returns a call at the least and at the most of each axis, the smallest first. `calls` give the values."""
    edges = edge_calls(Workload([Call(inputs) for inputs in calls]), shapes)
    return [call.tensors for call in sorted(edges, key=lambda call: call.size)]


def beyond(calls: Sequence[Inputs], shapes: ShapeRange, may_index_badly: bool) -> list[Inputs]:
    """Returns a call past the most of each axis, the smallest first. The model itself may not take them.

    A sequence of integers that is too long can index past a table, which would end a CUDA context. Such a call is left
    out unless `may_index_badly`.
    """
    workload = Workload([Call(inputs) for inputs in calls])
    found = []
    for axis, (least, most) in shapes.bounds.items():
        holders = [x for x, axes in zip(calls[0], shapes.axes, strict=True) if axis in axes[1:]]
        if may_index_badly or all(x.is_floating_point() for x in holders):
            nearest = call_near(workload, shapes.with_bounds(axis, least, 2 * most), axis, most + 1, step=1)
            if nearest:
                found.append(nearest[1])
    return [call.tensors for call in sorted(found, key=lambda call: call.size)]
