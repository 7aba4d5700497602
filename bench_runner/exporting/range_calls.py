"""Runs an export at the edges of its ranges of shapes and just beyond them, against the module that it holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bench_runner.backends.program import Forward
from bench_runner.backends.routing.edges import call_near, edge_calls
from bench_runner.backends.routing.trials import IndicesChecked, error_between, outputs_if_taken, outputs_of
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.portable.shapes import ShapeRange


class RangeTrial(NamedTuple):
    """One call that the original takes."""

    name: str
    inputs: Inputs
    is_smallest: bool  # among the edges of its range, or the calls beyond it
    error: float  # of the export, by the measure that its ranges were proven with
    failure: Exception | None  # that the export raised


def try_ranges(
    export: Forward,
    original: Forward,
    calls: Sequence[Inputs],
    ranges: Sequence[ShapeRange],
    report: Callable[[str], None],
) -> Iterator[RangeTrial]:
    """Yields the trials at the least and at the most of each axis, and past the most. `calls` give the values."""
    workload = Workload([Call(inputs) for inputs in calls])
    usual = outputs_of(original, workload.example)
    for shapes in ranges:
        for kind, chosen in (
            ("the edge", edge_calls(workload, shapes)),
            ("the larger shape", _beyond(workload, shapes)),
        ):
            is_smallest = True
            for call in sorted(chosen, key=lambda call: call.size):
                name = f"{kind} {' and '.join(dict.fromkeys(map(str, call.shapes)))}"
                report(name)
                with IndicesChecked():
                    expected = outputs_if_taken(original, call)
                if expected is None:
                    continue
                try:
                    actual = outputs_of(export, call)
                except Exception as error:
                    yield RangeTrial(name, call.tensors, False, math.inf, error)
                    continue
                yield RangeTrial(name, call.tensors, is_smallest, error_between(actual, expected, usual), None)
                is_smallest = False


def _beyond(workload: Workload, shapes: ShapeRange) -> list[Call]:
    calls = []
    for axis, (least, most) in shapes.bounds.items():
        nearest = call_near(workload, shapes.with_bounds(axis, least, 2 * most), axis, most + 1, step=1)
        if nearest:
            calls.append(nearest[1])
    return calls
