"""Widens the range of a workload's shapes, to make room for the inputs that the user has yet to send."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.context import Context
from bench_runner.backends.routing.edges import call_with
from bench_runner.backends.routing.trials import IndicesChecked, error_between, outputs_if_taken, outputs_of
from bench_runner.backends.workload import Workload
from bench_runner.config.recording_file import read_facts
from bench_runner.models.sources.script.spec import ScriptModel
from bench_runner.models.spec import ModelSpec
from bench_runner.models.state import describe_structure, state_kept
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import Unsupported

_ROOM = 1.5  # times the largest real size. Further out, nothing says that the program is still the faster one.
_LESS_ROOM = 1.25
_ROUNDING = 1e-3


def with_open_batch(workload: Workload, model: ModelSpec) -> Workload | None:
    """Returns the workload with a dynamic batch axis, if all of a script's recorded batches were full ones.

    Its next input may well end in a smaller batch. A script that sends one item at a time has none.
    """
    if not isinstance(model, ScriptModel) or model.example or len(workload.calls) == 1:
        return None
    shapes = workload.shapes
    places = read_facts(Path(model.recording)).batch_axes or ()
    sizes = {axes[place] for axes, place in zip(shapes.axes, places, strict=False) if place is not None}
    if len(sizes) != 1:
        return None
    (size,) = sizes
    if isinstance(size, str) or size == 1:
        return None
    name = f"size_{len(shapes.bounds)}"
    axes = tuple(
        tuple(name if place == batch_place else axis for place, axis in enumerate(of_tensor))
        for of_tensor, batch_place in zip(shapes.axes, places, strict=True)
    )
    return replace(workload, widened=ShapeRange(axes, {**shapes.bounds, name: (size, size)}))


def widened(module: nn.Module, workload: Workload, context: Context) -> Workload:
    """Returns the workload with each dynamic axis going down to 1 and somewhat up, as far as the module takes that."""
    seen = workload.shapes
    if seen.is_fixed:
        return workload

    def find(_: object) -> dict[str, Any]:
        with state_kept(module), IndicesChecked():
            _refuse_state(module, workload)
            shapes = seen
            for axis in seen.bounds:
                shapes = _lowered(module, workload, shapes, axis)
            for axis in seen.bounds:
                shapes = _raised(module, workload, shapes, axis)
        return dict(shapes.bounds)

    name = name_for(context.code_name, describe_structure(module), seen)
    bounds = context.job_cache.get(f"range-{name}", find).facts
    return replace(workload, widened=ShapeRange(seen.axes, {axis: (low, high) for axis, (low, high) in bounds.items()}))


def _refuse_state(module: nn.Module, workload: Workload) -> None:
    call = min(workload.calls, key=lambda call: call.size)
    if error_between(outputs_of(module, call), outputs_of(module, call)) > _ROUNDING:
        raise Unsupported(
            "The model keeps a state from one call to the next, so its calls cannot be shared between a program and "
            "eager PyTorch. Measure it at one size, with suite=inference."
        )


def _lowered(module: nn.Module, workload: Workload, shapes: ShapeRange, axis: str) -> ShapeRange:
    least, most = shapes.bounds[axis]
    for size in (2**power for power in range((least - 1).bit_length())):
        wider = shapes.with_bounds(axis, size, most)
        if _takes(module, workload, wider, axis, size):
            return wider
    return shapes


def _raised(module: nn.Module, workload: Workload, shapes: ShapeRange, axis: str) -> ShapeRange:
    least, most = shapes.bounds[axis]
    step = math.gcd(*(sizes[axis] for call in workload.calls if (sizes := shapes.sizes_in(call.shapes))))
    furthest = math.ceil(most * _ROOM / step) * step
    usual_limit = 2 ** most.bit_length()  # such as 512 positions
    for size in sorted(
        {furthest, min(usual_limit, furthest), math.ceil(most * _LESS_ROOM / step) * step}, reverse=True
    ):
        wider = shapes.with_bounds(axis, least, size)
        if _takes(module, workload, wider, axis, size):
            return wider
    return shapes


def _takes(module: nn.Module, workload: Workload, shapes: ShapeRange, axis: str, size: int) -> bool:
    call = call_with(workload, shapes, axis, size)
    return call is not None and outputs_if_taken(module, call) is not None
