"""Compares a program with eager PyTorch at sizes that it was not traced at, and narrows its range to what holds."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.mode import Mode
from bench_runner.backends.program import Program
from bench_runner.backends.routing.edges import call_near, real_sizes
from bench_runner.backends.routing.limits import error_limit
from bench_runner.backends.routing.trials import IndicesChecked, error_between, outputs_if_taken, outputs_of
from bench_runner.backends.workload import Call, Workload
from bench_runner.models.state import state_kept
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import Unsupported

_MOST_STEPS = 6  # from each edge inwards


def proven_range(mode: Mode, module: nn.Module, workload: Workload, program: Program) -> ShapeRange:
    """Returns the part of the program's range in which it gives eager's results. A job proves each program once."""
    shapes = program.shapes or workload.shapes
    if shapes.is_fixed or mode.spec.is_eager:
        return shapes
    context = mode.context
    setting = mode.config.setting.model_dump(mode="json", exclude={"optimize": {"routes"}})
    module_name = context.name_of(module)
    name = f"proof-{name_for(module_name, setting, shapes, program.notes.float_layers, context.calibration_name)}"
    entry = context.job_cache.find(name)
    if entry is None:
        # Not within `get`, since a compiler runs in the first call, and that time belongs to the build.
        with state_kept(module):
            found: dict[str, Any] = dict(_Proof(mode, module, workload, program, shapes).run().bounds)
        entry = context.job_cache.get(name, lambda _: found)
    return replace(shapes, bounds={axis: (least, most) for axis, (least, most) in entry.facts.items()})


class _Proof:
    def __init__(self, mode: Mode, module: nn.Module, workload: Workload, program: Program, shapes: ShapeRange) -> None:
        self._module = module
        self._workload = workload
        self._program = program
        self._shapes = shapes
        self._name = f"optimize={mode.spec.mode}"
        computes_in = mode.config.precision.compute_type(mode.context.device.has_tf32)
        covered = Workload([call for call in workload.calls if shapes.covers(call.shapes)] or workload.calls)
        self._usual = outputs_of(module, covered.example)
        usual_error = error_between(outputs_of(program, covered.example), self._usual)
        self._limit = error_limit(computes_in, usual_error)

    def run(self) -> ShapeRange:
        for axis in self._shapes.bounds:
            self._narrow(axis, is_least=True)
        for axis in self._shapes.bounds:
            self._narrow(axis, is_least=False)
        for axis in self._shapes.bounds:
            self._check_inside(axis)
        return self._shapes

    def _holds(self, call: Call) -> bool | None:
        """Whether the program gives eager's result. None if either does not take the call."""
        with IndicesChecked():
            expected = outputs_if_taken(self._module, call)
        if expected is None:
            return None
        try:
            actual = outputs_of(self._program, call)
        except Exception:
            return None
        return error_between(actual, expected, self._usual) <= self._limit

    def _narrow(self, axis: str, is_least: bool) -> None:
        """Moves one edge inwards, to the first size at which the program holds."""
        least, most = self._shapes.bounds[axis]
        for size, call in self._from_edge(axis, is_least):
            if self._holds(call):
                bounds = (size, most) if is_least else (least, size)
                self._shapes = self._shapes.with_bounds(axis, *bounds)
                return
        raise Unsupported(f"{self._name} does not give eager's result across {self._shapes.describe()}.")

    def _from_edge(self, axis: str, is_least: bool) -> Iterator[tuple[int, Call]]:
        """Yields calls from one edge inwards: synthetic ones beyond the real sizes, and then real ones."""
        least, most = self._shapes.bounds[axis]
        real = list(real_sizes(self._workload, self._shapes, axis).items())
        first_real, _ = real[0] if real else (most + 1, None)
        starts = [most]
        step = -1
        if is_least:
            starts = [least, *(2**power for power in range(1, 2 * _MOST_STEPS) if least < 2**power < first_real)]
            step = 1
        else:
            real.reverse()
        for start in starts:
            near = call_near(self._workload, self._shapes, axis, start, step)
            if near:
                yield near
        for place in (2**power - 1 for power in range(_MOST_STEPS)):
            yield from real[place : place + 1]

    def _check_inside(self, axis: str) -> None:
        """Tries two neighbouring sizes, since a fault often lies in how an odd size is halved."""
        least, most = self._shapes.bounds[axis]
        size = random.Random(most).randint(least, (least + most) // 2)
        for _ in range(2):
            near = call_near(self._workload, self._shapes, axis, size, 1)
            if near is None:
                return
            size, call = near
            if self._holds(call) is False:
                raise Unsupported(
                    f"{self._name} gives another result than eager PyTorch at the shapes {call.shapes}, "
                    "so one program does not hold for many sizes of this model."
                )
            size += 1
