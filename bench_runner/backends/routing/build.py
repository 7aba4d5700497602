"""Builds the program of a workload: one for a single shape, and a routed one for many."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from torch import nn

from bench_runner.backends.mode import Mode
from bench_runner.backends.partial.build import build_whole_or_in_parts
from bench_runner.backends.program import Program
from bench_runner.backends.routing.program import Destination, RoutedProgram, Routes
from bench_runner.backends.routing.proof import proven_range
from bench_runner.backends.routing.splitting import split, splitter_for
from bench_runner.backends.routing.widening import widened, with_open_batch
from bench_runner.backends.runtime.spec import RuntimeSpec
from bench_runner.backends.spec import Usage
from bench_runner.backends.workload import Call, Workload
from bench_runner.config.registry import MODES
from bench_runner.devices.spec import kind_of
from bench_runner.portable.shapes import ShapeRange
from bench_runner.status import Unsupported

_MOST_PROGRAMS = 4  # on one route. Each holds the weights again.
_LEAST_SHARE = 0.05  # of a route's work, for a further program to be worth that


def build_for_workload(mode: Mode, module: nn.Module, workload: Workload) -> Program:
    """Returns the module's program in the mode. Raises Unsupported if it takes none of the calls."""
    spec = mode.spec
    # Compiled kernels lose much by a dynamic axis, and `by_length` makes batches of many sizes itself.
    opened = isinstance(spec, RuntimeSpec) and not spec.by_length and with_open_batch(workload, mode.config.model)
    if opened:
        try:
            return _build_for_sizes(mode, module, opened)
        except Unsupported as refusal:
            print(f"The batch size stays as it was recorded. {refusal}")
    return _build_for_sizes(mode, module, workload)


def _build_for_sizes(mode: Mode, module: nn.Module, workload: Workload) -> Program:
    spec = mode.spec
    if spec.routes or spec.by_length:
        if len(workload.calls) == 1:
            raise Unsupported("optimize.routes and optimize.by_length need the many calls of suite=replay.")
    elif spec.is_eager or workload.shapes.is_fixed:
        return build_whole_or_in_parts(mode, module, workload)
    if not spec.takes_any_size:
        raise Unsupported(
            f"optimize={spec.mode} builds a program for one shape, and these calls have many: "
            f"{workload.shapes.describe()}. Use a runtime, compile or aot."
        )

    routes = _build_routes(mode, module, workload)
    eager_calls = [call for call in workload.calls if not _has_program(routes, call)]
    if len(eager_calls) == len(workload.calls):
        raise Unsupported(f"None of the calls would run in optimize={spec.mode}.")
    if eager_calls and _is_converted(mode):
        raise Unsupported(
            f"{len(eager_calls)} of the calls would run in eager PyTorch, such as one of the shapes "
            f"{eager_calls[0].shapes}. That cannot be measured in a setting that converts the module's weights."
        )
    return RoutedProgram(mode.config, module, routes, covered_share=1 - len(eager_calls) / len(workload.calls))


def _is_converted(mode: Mode) -> bool:
    """Whether the module is no longer as the user has it."""
    precision = mode.config.precision
    is_quantized = bool(precision.quantize) and not mode.applies_precision
    return is_quantized or mode.spec.channels_last or mode.spec.precision_in_torch(precision).weights != "fp32"


def _has_program(routes: Routes, call: Call) -> bool:
    destination = routes[max(size for size in routes if size <= call.size)]
    return destination is not None and destination.takes(call)


def _build_routes(mode: Mode, module: nn.Module, workload: Workload) -> Routes:
    """Builds each route's programs.

    A mode is built for all the calls, which shares its graph with the unrouted setting. Only where it has two routes in
    a row is each built for its own calls.
    """
    names = {0: mode.spec.mode} | {route.from_size: route.mode for route in mode.spec.routes or ()}
    divided = {name for name, following in pairwise(names.values()) if name == following}
    shared: dict[str, Destination] = {}
    routes: Routes = {}
    for (first, name), end in zip(names.items(), [*list(names)[1:], float("inf")], strict=True):
        calls = [call for call in workload.calls if first <= call.size < end]
        if name == "eager" and mode.spec.routes:
            routes[first] = None
        elif name in divided and calls:
            routes[first] = _build_destination(_mode_named(name, mode), module, Workload(calls))
        else:
            if name not in shared:
                shared[name] = _build_destination(_mode_named(name, mode), module, workload)
            routes[first] = shared[name]
    return routes


def _mode_named(name: str, mode: Mode) -> Mode:
    """Returns the mode of that name, with the experiment's precision and caches."""
    if name == mode.spec.mode:
        return mode
    spec = MODES.spec(name)(mode=name, by_length=mode.spec.by_length)
    precision = mode.config.precision
    refusal = spec.refusal(Usage(kind_of(mode.device_type), is_training=False, precision=precision))
    if refusal:
        raise Unsupported(refusal)
    if spec.precision_in_torch(precision) != mode.spec.precision_in_torch(precision):
        raise Unsupported(f"In this precision, {name} and {mode.spec.mode} need different types of weights.")
    other: Mode = MODES.implementation(name)(mode.config.model_copy(update={"optimize": spec}), mode.device_type)
    other.context = mode.context
    return other


def _build_destination(mode: Mode, module: nn.Module, workload: Workload) -> Destination:
    if not mode.spec.by_length:
        return Destination(_build_programs(mode, module, workload))
    splitter = splitter_for(module, workload, mode.device_type)
    programs = _build_programs(mode, module, split(splitter, workload))
    shapes, _ = programs[0]
    items = shapes.axes[splitter.mask][0]
    if isinstance(items, str):
        _, items = shapes.bounds[items]
    return Destination(programs, replace(splitter, most_items=items))


def _build_programs(mode: Mode, module: nn.Module, workload: Workload) -> list[tuple[ShapeRange, Program]]:
    """Builds a program for all the calls, and further ones for those that it leaves, as where a model branches."""
    programs = [_build_proven(mode, module, workload)]
    least_work = _LEAST_SHARE * _work_of(workload.calls)
    left = _not_covered(workload.calls, programs[0][0])
    while len(programs) < _MOST_PROGRAMS and _work_of(left) >= least_work:
        try:
            shapes, program = _build_proven(mode, module, Workload(left))
        except Unsupported as refusal:
            print(f"{len(left)} calls stay in eager PyTorch. {refusal}")
            break
        still_left = _not_covered(left, shapes)
        if _work_of(left) - _work_of(still_left) < least_work:
            break
        programs.append((shapes, program))
        left = still_left
    return programs


def _build_proven(mode: Mode, module: nn.Module, workload: Workload) -> tuple[ShapeRange, Program]:
    workload = widened(module, workload, mode.context)
    program = build_whole_or_in_parts(mode, module, workload)
    return proven_range(mode, module, workload, program), program


def _not_covered(calls: Sequence[Call], shapes: ShapeRange) -> list[Call]:
    return [call for call in calls if not shapes.covers(call.shapes)]


def _work_of(calls: Sequence[Call]) -> int:
    return sum(call.size for call in calls)
