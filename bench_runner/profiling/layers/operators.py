"""Tells the kernels among a trace's operators from views and wrappers, and reads their inputs."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any

import torch
from torch._C._profiler import _TensorMetadata

from bench_runner.measure.flop_formulas import HEAVY
from bench_runner.profiling.layers import work
from bench_runner.profiling.layers.work import FORMULAS, Operand, PackedWeight, Work

# Kernels that consist of other operators
_FUSED = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention", "aten::_trilinear")
_NO_WORK = re.compile(r"aten::(empty|resize|set_|is_|_local_scalar_dense|record_stream|_use_cudnn|_fused_sdp_choice)")
_POINTWISE_CELL = re.compile(r"aten::_thnn_fused_")
_UNCOUNTED = re.compile(r"ctc_loss|_addmm|_mm_|solve|svd|cholesky|pdist|embedding_b[ay]\w+(bit|byte)")
_PACKED = re.compile(r"quantized::(linear|conv\dd)|aten::quantized_(lstm|gru)$")
_LIBRARY_OPERATOR = re.compile(r"\w+::\w+$")
_FUSED_BY_TORCHSCRIPT = ("fused_", "prim::TensorExprGroup")


class Role(Enum):
    KERNEL = auto()
    UNKNOWN_KERNEL = auto()
    WRAPPER = auto()  # It only calls other operators, if any.


@dataclass(frozen=True)
class Operator:
    role: Role
    is_pointwise: bool = False
    out_arities: frozenset[int] = frozenset()  # the numbers of inputs that mean that the last one is `out`


@cache
def operator_named(name: str) -> Operator:
    if name in FORMULAS or _PACKED.match(name):
        return Operator(Role.KERNEL)
    if name.startswith(_FUSED_BY_TORCHSCRIPT):
        return Operator(Role.UNKNOWN_KERNEL)
    if name in _FUSED or _NO_WORK.match(name) or not _LIBRARY_OPERATOR.match(name):
        return Operator(Role.WRAPPER)
    schemas = [schema for schema in torch._C._jit_get_schemas_for_operator(name) if _is_dispatched(schema)]
    if not schemas or name.startswith("profiler::") or any(_is_view(schema) for schema in schemas):
        return Operator(Role.WRAPPER)
    if name.startswith("aten::fbgemm"):  # These compute, although they have no kernel of their own.
        return Operator(Role.UNKNOWN_KERNEL)
    is_torchs = name.startswith(("aten::", "quantized::"))
    composite_keys = ["CompositeImplicitAutograd"]
    if is_torchs:
        composite_keys += ["CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"]
    if _has_kernel(schemas, composite_keys) and not _has_kernel(schemas, ["CPU", "CUDA"]):
        return Operator(Role.WRAPPER)
    is_heavy = HEAVY.search(name) and not _POINTWISE_CELL.match(name)
    if not is_torchs or is_heavy or _UNCOUNTED.search(name):
        return Operator(Role.UNKNOWN_KERNEL)
    return Operator(Role.KERNEL, _is_pointwise(name), _out_arities(schemas))


def _full_name(schema: Any) -> str:
    return f"{schema.name}.{schema.overload_name}".removesuffix(".")


def _is_dispatched(schema: Any) -> bool:
    """TorchScript has operators of the same names for numbers and lists."""
    return torch._C._dispatch_has_kernel(_full_name(schema))


def _has_kernel(schemas: list[Any], keys: list[str]) -> bool:
    has_kernel: Any = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(_full_name(schema), key) for schema in schemas for key in keys)


def _is_view(schema: Any) -> bool:
    return any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns)


def _is_pointwise(name: str) -> bool:
    library, short_name = name.split("::")
    packet = getattr(getattr(torch.ops, library), short_name)
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _out_arities(schemas: list[Any]) -> frozenset[int]:
    with_out = {len(schema.arguments) for schema in schemas if _has_out(schema)}
    without_out = {len(schema.arguments) for schema in schemas if not _has_out(schema)}
    return frozenset(with_out - without_out)


def _has_out(schema: Any) -> bool:
    return any(argument.is_out for argument in schema.arguments)


class WorkReader:
    """Counts the work of the kernels in one trace."""

    def __init__(self, trace: Any) -> None:
        self._trace = trace

    def read(self, event: Any, weight: PackedWeight | None) -> tuple[Work | None, torch.device]:
        """Returns a kernel's work, or None if that is unknown, and its device."""
        recorded = event.extra_fields.inputs
        inputs = [_operand(value) for value in recorded]
        operands = list(work.operands(inputs))
        devices = [operand.device for operand in operands if operand.device.type != "cpu"]
        device = next(iter(devices), torch.device("cpu"))
        is_sparse = any(len(operand.strides) != len(operand.shape) for operand in operands)
        if is_sparse or operator_named(event.name).role is Role.UNKNOWN_KERNEL:
            return None, device
        try:
            return self._count(event, inputs, weight), device
        except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
            return None, device  # The profiler leaves out some inputs, such as nested tensors.

    def _count(self, event: Any, inputs: list[Any], weight: PackedWeight | None) -> Work | None:
        name = event.name
        if _PACKED.match(name):
            return work.quantized_work(name, inputs[0], weight) if weight else None
        if name in FORMULAS:
            return FORMULAS[name](self._with_lists(event, inputs))
        if name == "aten::index":
            # Its indices are not recorded, but it ends by viewing the table in the shape of its output.
            views = [child for child in event.children if child.name == "aten::as_strided"]
            return work.indexing_work(inputs[0], output=self._events[views[-1].correlation_id].concrete_inputs()[1])
        operator = operator_named(name)
        if len(inputs) in operator.out_arities:
            inputs = inputs[:-1]
        return work.light_work(name, inputs, operator.is_pointwise)

    def _with_lists(self, event: Any, inputs: list[Any]) -> list[Any]:
        """Fills in the lists of numbers, such as strides, which only the flat events have."""
        if not any(value is None for value in inputs):
            return inputs
        concrete = self._events[event.correlation_id].concrete_inputs()
        for index, value in enumerate(concrete):
            if inputs[index] is None:
                inputs[index] = value
        return inputs

    @cached_property
    def _events(self) -> dict[int, Any]:
        return {event.correlation_id(): event for event in self._trace.events() if event.name().startswith("aten::")}


def _operand(value: Any) -> Any:
    if isinstance(value, _TensorMetadata):
        return Operand(value.impl_ptr, value.sizes, value.strides, value.dtype, value.device)
    if isinstance(value, list):
        return [_operand(item) for item in value]
    return value
