"""Captures a module for a range of shapes. It chooses the sizes to trace at, and the axes that can stay dynamic."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from bench_runner.backends.graph.capture import Captured, capture
from bench_runner.backends.graph.ranges import conditions_of, holds, narrowed
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.config.precision import Precision
from bench_runner.portable.shapes import ShapeRange, Sizes
from bench_runner.status import Unsupported

_MOST_CAPTURES = 4  # that work, in the search for the one that holds for most calls
_MOST_REFUSED = 3  # sizes that the model itself does not take
_NARROW = 1.02  # the most of an axis's sizes, over the least
_FIXES_A_NUMBER = re.compile(r" == (?!0$)[\d.]+$")
_OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


@dataclass(frozen=True)
class Tracing:
    """Where a graph is traced."""

    sizes: Sizes
    dynamic: Sequence[str]  # the names of the axes that tracing is to leave open
    keeps_sizes: bool = False  # whether `len`, `int` and the like pass symbolic sizes on

    def inputs(self, workload: Workload) -> Inputs:
        """A real call's tensors if one has these sizes, since the graph holds what Python reads from them."""
        if workload.shapes.is_fixed:
            return workload.example.tensors
        shapes = [list(shape) for shape in workload.shapes.shapes_at(self.sizes)]
        real = [call for call in (workload.example, *workload.calls) if call.shapes == shapes]
        call = real[0] if real else workload.call_at(self.sizes)
        return tuple(_dense(x) for x in call.tensors)

    def capture(self, module: nn.Module, workload: Workload, precision: Precision) -> Captured:
        axes = [
            {place: str(axis) for place, axis in enumerate(axes) if axis in self.dynamic}
            for axes in workload.shapes.axes
        ]
        return capture(module, self.inputs(workload), precision, axes, self.keeps_sizes)


@dataclass(frozen=True)
class RangedGraph:
    """A graph, and what it requires of the dynamic axes."""

    captured: Captured
    tracing: Tracing
    conditions: list[str]


def _dense(x: torch.Tensor) -> torch.Tensor:
    """A tensor whose strides follow from its shape. Those of a slice would be symbols of their own."""
    if x.layout != torch.strided or x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x.contiguous()


def capture_for(module: nn.Module, workload: Workload, precision: Precision) -> RangedGraph:
    """Returns the graph that holds for most of the workload's calls."""
    if workload.shapes.is_fixed:
        tracing = Tracing({}, ())
        return RangedGraph(tracing.capture(module, workload, precision), tracing, [])
    return _Search(module, workload, precision).best()


class _Search:
    def __init__(self, module: nn.Module, workload: Workload, precision: Precision) -> None:
        self._module = module
        self._workload = workload
        self._precision = precision
        self._shapes = workload.shapes
        self._calls = [call for call in workload.calls if self._shapes.covers(call.shapes)] or workload.calls
        self._tried: list[Tracing] = []
        self._keeps_sizes = False

    def best(self) -> RangedGraph:
        names = [name for name, (least, most) in self._shapes.bounds.items() if least < most]
        graph = self._typical(self._calls, names) or self._with_fewer_axes(names)
        graphs = [graph]
        while len(graphs) < _MOST_CAPTURES:
            further = self._improved(graphs[-1])
            if further is None:
                break
            graphs.append(further)
        return min(reversed(graphs), key=lambda graph: len(self._left_out(graph)))

    def _with_fewer_axes(self, names: Sequence[str]) -> RangedGraph:
        """The fixed graph comes first, since it says best why a model cannot be captured at all."""
        fixed = self._capture(Tracing(self._commonest(self._calls, self._shapes.bounds), ()))
        choices = [[other for other in names if other != name] for name in names]
        choices += [[name] for name in names if len(names) > 2]
        choices.sort(key=lambda dynamic: -len(self._alike(self._calls, dynamic)))
        for dynamic in filter(None, choices):
            graph = self._typical(self._calls, dynamic)
            if graph:
                return graph
        return fixed

    def _improved(self, graph: RangedGraph) -> RangedGraph | None:
        """Traces once more, if the graph shows where that would cover more."""
        traced = graph.tracing
        if not traced.keeps_sizes and any(map(_FIXES_A_NUMBER.search, graph.conditions)):
            kept = self._first_that_works([replace(traced, keeps_sizes=True)])
            if kept and not set(graph.conditions) <= set(kept.conditions):
                self._keeps_sizes = True
                return kept
        shapes = narrowed(self._shapes, graph.conditions) or self._shapes
        fixed = [name for name in traced.dynamic if f"{name} == {traced.sizes[name]}" in graph.conditions]
        # An axis that is all but fixed is not worth the slower conversion and the slower kernels.
        nearly_fixed = [
            name for name in traced.dynamic if _is_narrow(shapes, name) and not _is_narrow(self._shapes, name)
        ]
        dynamic = [name for name in traced.dynamic if name not in (*fixed, *nearly_fixed)]
        left_out = self._left_out(graph)
        if len(dynamic) < len(traced.dynamic):
            gain = len(self._alike(self._calls, dynamic)) - (len(self._calls) - len(left_out))
            if gain < 0 or (gain == 0 and set(nearly_fixed) <= set(fixed)):
                return None
            return self._typical(self._calls, dynamic)
        # A cache, such as that of rotary embeddings, is as long as the traced call made it.
        most = {name: self._shapes.bounds[name][1] for name in dynamic}
        cached = {name: most[name] for name in dynamic if traced.sizes[name] == shapes.bounds[name][1] < most[name]}
        if cached:
            return self._first_that_works([Tracing({**traced.sizes, **cached}, dynamic, self._keeps_sizes)])
        has_fixed_axes = len(self._alike(self._calls, dynamic)) < len(self._calls)
        if not has_fixed_axes and 2 * len(left_out) > len(self._calls):  # Most calls take another branch.
            return self._typical(left_out, dynamic)
        return None

    def _typical(self, calls: Sequence[Call], dynamic: Sequence[str]) -> RangedGraph | None:
        """The graph of a call near the median, which is on the same side of the model's branches as most."""
        return self._first_that_works(self._typical_tracings(self._alike(calls, dynamic), dynamic))

    def _typical_tracings(self, calls: Sequence[Call], dynamic: Sequence[str]) -> Iterator[Tracing]:
        by_size = sorted(calls, key=lambda call: call.size)
        middle = (len(by_size) - 1) // 2
        places = sorted(range(len(by_size)), key=lambda place: abs(place - middle))
        real = [self._sizes_of(by_size[place]) for place in places]
        traceable = [_without_ones(sizes, dynamic) for sizes in real]
        # Equal sizes may be taken for one, so a near call with distinct ones is better.
        near = traceable[: max(1, len(traceable) // 2)]
        distinct = [sizes for sizes in near if len({sizes[name] for name in dynamic}) == len(dynamic)]
        unchanged = [sizes for sizes in traceable if sizes in real]
        for sizes in (*distinct[:1], traceable[0], *unchanged[:1], *traceable[1:]):
            yield Tracing(sizes, dynamic, self._keeps_sizes)

    def _first_that_works(self, tracings: Iterator[Tracing] | list[Tracing]) -> RangedGraph | None:
        refused = 0
        for tracing in tracings:
            if tracing in self._tried:
                continue
            try:
                return self._capture(tracing)
            except _OUT_OF_MEMORY:
                raise
            except Unsupported as error:
                print(f"No graph has {' and '.join(tracing.dynamic) or 'nothing'} dynamic: {error}")
                return None
            except Exception as error:
                print(f"The model does not take {tracing.sizes}: {error}")
                refused += 1
                if refused == _MOST_REFUSED:
                    break
        return None

    def _capture(self, tracing: Tracing) -> RangedGraph:
        self._tried.append(tracing)
        captured = tracing.capture(self._module, self._workload, self._precision)
        try:
            conditions = conditions_of(captured.program, self._shapes)
            for condition in conditions:
                if not holds(condition, tracing.sizes):
                    raise ValueError(f"The graph requires {condition}, which the traced call does not meet.")
        except Exception as error:
            raise Unsupported(f"The shapes that the graph holds for cannot be told. {error}") from error
        return RangedGraph(captured, tracing, conditions)

    def _left_out(self, graph: RangedGraph) -> list[Call]:
        shapes = narrowed(self._shapes, graph.conditions)
        return [call for call in self._calls if not (shapes and shapes.covers(call.shapes))]

    def _sizes_of(self, call: Call) -> dict[str, int]:
        sizes = self._shapes.sizes_in(call.shapes)
        assert sizes is not None
        return sizes

    def _commonest(self, calls: Sequence[Call], names: Collection[str]) -> dict[str, int]:
        """The sizes of those axes that most calls have. Of equally common ones, those nearest to the median's."""
        median = self._workload.example.size
        by_nearness = sorted(calls, key=lambda call: abs(call.size - median))
        counts = Counter(tuple(self._sizes_of(call)[name] for name in names) for call in by_nearness)
        return dict(zip(names, counts.most_common(1)[0][0], strict=True))

    def _alike(self, calls: Sequence[Call], dynamic: Collection[str]) -> list[Call]:
        """The most calls that one graph with these dynamic axes can hold for."""
        fixed = self._commonest(calls, [name for name in self._shapes.bounds if name not in dynamic])
        return [call for call in calls if fixed.items() <= self._sizes_of(call).items()]


def _is_narrow(shapes: ShapeRange, name: str) -> bool:
    least, most = shapes.bounds[name]
    return most < _NARROW * least


def _without_ones(sizes: Sizes, dynamic: Sequence[str]) -> dict[str, int]:
    """Tracing would fix an axis of size 1, so each gets the least size that no other axis has."""
    changed = dict(sizes)
    for name in dynamic:
        if changed[name] < 2:
            changed[name] = next(size for size in range(2, len(sizes) + 3) if size not in changed.values())
    return changed
