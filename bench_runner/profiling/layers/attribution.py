"""Gives each event of an inspected step to a layer."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C._profiler import _EventType

from bench_runner.profiling.layers.costs import COMPILED, OUTSIDE, Category, Cost
from bench_runner.profiling.layers.inspection import BACKWARD_MARK, CUT_MARK, Boundary, Inspection, TracedLayer
from bench_runner.profiling.layers.operators import Role, WorkReader, operator_named
from bench_runner.profiling.layers.overhead import Overhead
from bench_runner.profiling.layers.timeline import GpuKernel, GpuTimeline, gpu_kernels
from bench_runner.profiling.layers.work import Work

_NODE = "autograd::engine::evaluate_function"
_COLLECTIVES = ("c10d::", "c10d_functional::", "_c10d_functional::", "record_param_comms", "nccl:", "gloo:")
# A CPU does less work than this in a microsecond or two, so the time of such a kernel is that of calling it.
_TINY_BYTES = 16 * 1024
_TINY_FLOPS = 100_000
_MOST_OVERHEAD = 0.75  # of a traced time, however the overhead was measured


@dataclass(frozen=True)
class _Scope:
    layer: TracedLayer
    is_backward: bool = False
    is_in_node: bool = False


def attribute(inspection: Inspection, overhead: Overhead) -> list[Cost]:
    """Returns the own costs of the step's layers."""
    ledger = _Ledger()
    kernels = gpu_kernels(inspection.trace) if inspection.with_cuda else []
    _Walk(inspection, GpuTimeline(kernels), overhead, ledger).run()
    for layer in inspection.layers.values():
        if layer.calls:
            ledger.cost(_Scope(layer), "python").calls = layer.calls
            ledger.add_python(_Scope(layer), 0.0, overhead_s=layer.marks * overhead.mark_s)
        if layer.unseen_s:
            ledger.cost(_Scope(layer), "unseen").time_s = layer.unseen_s
    costs = ledger.without_overhead()
    if inspection.is_distributed:
        return [_as_wait(cost) for cost in costs]
    return costs


def _as_wait(cost: Cost) -> Cost:
    """DDP waits for the other ranks outside any operator: before the forward pass, and after the backward pass."""
    if cost.category == "python" and (cost.module == OUTSIDE or cost.kind == "DistributedDataParallel"):
        return replace(cost, category="wait")
    return cost


class _Ledger:
    def __init__(self) -> None:
        self._costs: dict[tuple[Any, ...], Cost] = {}
        self._overheads_s: dict[int, float] = defaultdict(float)  # by the cost's id

    def add_python(self, scope: _Scope, time_s: float, overhead_s: float = 0.0) -> None:
        """Adds time outside kernels, of which `overhead_s` is the tracing's own."""
        cost = self.cost(scope, "python")
        cost.time_s += time_s
        self._overheads_s[id(cost)] += overhead_s

    def without_overhead(self) -> list[Cost]:
        costs = []
        for cost in self._costs.values():
            time_s = max(0.0, cost.time_s)
            overhead_s = min(self._overheads_s[id(cost)], _MOST_OVERHEAD * time_s)
            costs.append(replace(cost, time_s=time_s - overhead_s))
        return costs

    def cost(self, scope: _Scope, category: Category, operator: str = "", device: str = "", dtype: str = "") -> Cost:
        layer = scope.layer
        key = (layer, scope.is_backward, category, operator, device, dtype)
        if key not in self._costs:
            self._costs[key] = Cost(
                module=layer.module,
                name=layer.name,
                kind=layer.kind,
                is_backward=scope.is_backward,
                category=category,
                operator=operator,
                device=device,
                dtype=dtype,
            )
        return self._costs[key]


class _Walk:
    """One pass over a trace's tree. An event's own time is what its children leave of it."""

    def __init__(self, inspection: Inspection, timeline: GpuTimeline, overhead: Overhead, ledger: _Ledger) -> None:
        trace = inspection.trace
        self._inspection = inspection
        self._roots = _operators(trace.experimental_event_tree())
        self._reader = WorkReader(trace)
        self._timeline = timeline
        self._overhead = overhead
        self._ledger = ledger
        self._last_node_layer = inspection.outside
        self._cut_ns: int | None = None
        if inspection.is_cut:
            self._cut_ns = next((event.start_ns() for event in trace.events() if event.name() == CUT_MARK), None)

    def run(self) -> None:
        outside = _Scope(self._inspection.outside, is_backward=True)
        for event in self._roots:
            if event.name in self._inspection.layers:
                self._visit(event, _Scope(self._inspection.outside))
            elif event.name.startswith(_NODE):
                # A GPU's nodes run in a thread of their own, while the backward pass waits for them.
                self._visit(event, outside)
                self._ledger.add_python(outside, -self._host_s(event))

    def _visit(self, event: Any, scope: _Scope) -> None:
        name = event.name
        if name == BACKWARD_MARK:
            self._visit_wrapper(event, _Scope(self._inspection.outside, is_backward=True))
        elif name in self._inspection.layers:
            self._visit_layer(event, replace(scope, layer=self._inspection.layers[name]))
        elif name.startswith(_NODE):
            self._visit_layer(event, replace(scope, layer=self._maker_of(event, scope), is_in_node=True))
        elif name.startswith(_COLLECTIVES):
            self._ledger.cost(scope, "wait", "a collective").time_s += self._host_s(event) + self._gpu_s(event)
        elif operator_named(name).role is Role.WRAPPER or any(child.name == name for child in event.children):
            self._visit_wrapper(event, scope)  # Autocast calls an operator again, with other types.
        else:
            self._visit_kernel(event, scope)

    def _visit_layer(self, event: Any, scope: _Scope) -> None:
        if scope.layer.is_compiled:
            self._add_kernel(event, scope, COMPILED, work=None, device=self._device_of(event))
            return
        if not scope.is_backward:
            called = sum(child.name.startswith(("aten::", "quantized::")) for child in event.children)
            self._ledger.cost(scope, "python").operators += called
        self._visit_wrapper(event, scope)

    def _visit_wrapper(self, event: Any, scope: _Scope) -> None:
        own_s = self._host_s(event)
        for child in _operators(event.children):
            own_s -= self._host_s(child)
            self._visit(child, scope)
        is_mark = event.name in self._inspection.layers
        self._ledger.add_python(scope, own_s, overhead_s=0.0 if is_mark else self._overhead.event_s)
        for kernel in self._timeline.launched_by(event.correlation_id):  # by Triton, or by an extension
            cost = self._ledger.cost(scope, "unknown", "a custom kernel", kernel.device)
            cost.time_s += kernel.time_s

    def _visit_kernel(self, event: Any, scope: _Scope) -> None:
        work, device = self._reader.read(event, scope.layer.weight)
        if device.type not in ("cpu", "cuda"):  # whose kernels' times are not traced
            work = None
        self._add_kernel(event, scope, event.name, work, str(device))

    def _add_kernel(self, event: Any, scope: _Scope, operator: str, work: Work | None, device: str) -> None:
        if work is None:
            cost = self._ledger.cost(scope, "unknown", operator, device)
        elif work.family:
            cost = self._ledger.cost(scope, "product", operator, device, self._type_of(work, device))
        else:
            cost = self._ledger.cost(scope, "light", operator, device)
        if work:
            cost.flops += work.flops
            cost.bytes += work.bytes
        if not _is_tiny(work) and not device.startswith("cuda"):
            cost.time_s += self._host_s(event)
            cost.launches += 1
            return
        overhead_s = sum(self._overhead.event_s for _ in _with_descendants(event))
        self._ledger.add_python(scope, self._host_s(event), overhead_s)
        cost.time_s += self._gpu_s(event)

    def _maker_of(self, node: Any, scope: _Scope) -> TracedLayer:
        """Returns the layer whose forward pass made an autograd node."""
        number = node.extra_fields.sequence_number
        if number < 0:  # A parameter's gradient is accumulated as soon as the node before has computed it.
            return self._last_node_layer
        boundaries = self._inspection.boundaries
        if scope.is_in_node:
            boundaries = self._inspection.recomputed_boundaries
        layer = _layer_at(boundaries, number)
        if layer is None or layer is self._inspection.outside:
            layer = scope.layer
        self._last_node_layer = layer
        return layer

    def _device_of(self, event: Any) -> str:
        """Returns where an opaque event has computed."""
        return next((kernel.device for kernel in self._gpu_kernels(event)), "cpu")

    def _gpu_s(self, event: Any) -> float:
        return sum(kernel.time_s for kernel in self._gpu_kernels(event))

    def _gpu_kernels(self, event: Any) -> Iterator[GpuKernel]:
        if self._timeline:
            for launcher in _with_descendants(event):
                yield from self._timeline.launched_by(launcher.correlation_id)

    def _type_of(self, work: Work, device: str) -> str:
        dtype = work.dtype or torch.float32
        if dtype.is_complex:
            dtype = {4: torch.float16, 8: torch.float32, 16: torch.float64}[dtype.itemsize]
        if dtype is torch.float32:
            return self._inspection.fp32_types.get((device.partition(":")[0], work.family), "float32")
        return str(dtype).removeprefix("torch.")

    def _host_s(self, event: Any) -> float:
        start_ns = event.start_time_ns
        end_ns = max(start_ns, event.end_time_ns)
        if self._cut_ns is not None:
            start_ns = min(start_ns, self._cut_ns)
            end_ns = min(end_ns, self._cut_ns)
        return self._timeline.idle_s(start_ns, end_ns)


def _is_tiny(work: Work | None) -> bool:
    return work is not None and not work.is_partial and work.bytes < _TINY_BYTES and work.flops < _TINY_FLOPS


def _operators(events: list[Any]) -> list[Any]:
    """Leaves out the calls of CUDA's runtime, and its kernels."""
    return [event for event in events if event.tag == _EventType.TorchOp]


def _with_descendants(event: Any) -> Iterator[Any]:
    yield event
    for child in _operators(event.children):
        yield from _with_descendants(child)


def _layer_at(boundaries: list[Boundary], number: int) -> TracedLayer | None:
    index = bisect.bisect_right(boundaries, number, key=lambda boundary: boundary[0]) - 1
    if index < 0:
        return None
    return boundaries[index][1]
