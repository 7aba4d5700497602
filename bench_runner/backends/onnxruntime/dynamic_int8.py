"""Gives an ONNX graph's linear layers int8 weights, and activations whose scales are found in each call.

ONNX Runtime's own quantizer goes through the channels one by one, which takes many seconds, and has only one scale for
a whole batch. Convolutions stay in float, since their dynamic kernel is slower.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy
import onnx_ir as ir

from bench_runner.backends.onnxruntime.graph_edits import Inserter, constant_of, only_user, replace_value, tidy
from bench_runner.portable.parts import OnnxPart

_CONTRIB = "com.microsoft"
_TINY = numpy.float32(1e-30)  # the scale of nothing but zeros


@dataclass(frozen=True)
class _Linear:
    """A product with a weight, and its bias."""

    node: ir.Node
    weight: numpy.ndarray  # [inputs, outputs]
    bias: ir.Value | None
    result: ir.Value

    @property
    def source(self) -> Hashable:
        """What layers with the same weight have in common."""
        return self.node.inputs[1], self.node.attributes.get_int("transB", 0)


def quantize_dynamic(part: OnnxPart, file: Path, float_layers: Collection[str], has_row_scales: bool) -> None:
    """Writes the part in int8. With `has_row_scales`, each token has its own scale, which is closer and slower."""
    model = ir.load(part.file)
    graph = model.graph
    float_nodes = set(part.nodes_of(float_layers))
    linears = [linear for node in graph if node.name not in float_nodes and (linear := _linear_at(node))]
    quantizer = _Quantizer(has_row_scales, uses=Counter(linear.source for linear in linears))
    for linear in linears:
        quantizer.convert(linear)
    graph.opset_imports[_CONTRIB] = 1
    tidy(model)
    recurrent = [node.name for node in graph if node.op_type == "LSTM" and node.name not in float_nodes]
    if recurrent:
        _quantize_lstms(model, recurrent, file)
    else:
        ir.save(model, file, external_data=f"{file.name}.data")


def _quantize_lstms(model: ir.Model, names: list[str | None], file: Path) -> None:
    from onnxruntime import quantization

    ir.external_data.load_to_model(model)
    for weight in model.graph.initializers.values():
        weight.shape = None  # The quantizer transposes the weights, and would then find their shapes wrong.
    quantization.quantize_dynamic(
        ir.to_proto(model),
        file,
        op_types_to_quantize=["LSTM"],
        nodes_to_quantize=names,
        per_channel=True,
        use_external_data_format=True,
    )


def _linear_at(node: ir.Node) -> _Linear | None:
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    weight = constant_of(node.inputs[1])
    if weight is None or weight.ndim != 2 or weight.dtype != numpy.float32 or not weight.size:
        return None
    (result,) = node.outputs
    if node.op_type == "MatMul":
        addition = only_user(result, "Add")
        if addition:
            for term in addition.inputs:
                if _is_bias(term, weight):
                    return _Linear(node, weight, term, addition.outputs[0])
        return _Linear(node, weight, None, result)

    options = node.attributes
    if options.get_int("transA", 0) or options.get_float("alpha", 1.0) != 1 or options.get_float("beta", 1.0) != 1:
        return None
    if options.get_int("transB", 0):
        weight = weight.T
    bias = next(iter(node.inputs[2:]), None)
    if bias is not None and not _is_bias(bias, weight):
        return None
    return _Linear(node, weight, bias, result)


def _is_bias(value: ir.Value | None, weight: numpy.ndarray) -> bool:
    values = constant_of(value)
    return values is not None and values.shape == weight.shape[1:]


class _Quantizer:
    """Converts the linear layers of one graph, in its order. Those with one input share its int8 form."""

    def __init__(self, has_row_scales: bool, uses: Counter[Hashable]) -> None:
        self._has_row_scales = has_row_scales
        self._uses = uses
        self._activations: dict[ir.Value, tuple[list[ir.Value], ir.Value | None]] = {}
        self._weights: dict[Hashable, list[ir.Value]] = {}  # Layers may share theirs.

    def convert(self, linear: _Linear) -> None:
        add = Inserter(linear.node)
        x = linear.node.inputs[0]  # which an earlier layer's conversion may have replaced
        assert x is not None
        if x not in self._activations:
            self._activations[x] = self._quantized_activation(add, x)
        (values, scale, zero), row_scales = self._activations[x]
        source = linear.source
        if source not in self._weights:
            self._weights[source] = _quantized_weight(add, linear.weight, is_shared=self._uses[source] > 1)
        weight, weight_scales, weight_zero = self._weights[source]
        inputs = [values, weight, scale, weight_scales, zero, weight_zero]
        if row_scales is None:
            result = add("MatMulIntegerToFloat", *inputs, linear.bias, domain=_CONTRIB)
        else:
            result = add("Mul", add("MatMulIntegerToFloat", *inputs, domain=_CONTRIB), row_scales)
            if linear.bias is not None:
                result = add("Add", result, linear.bias)
        replace_value(linear.result, result)

    def _quantized_activation(self, add: Inserter, x: ir.Value) -> tuple[list[ir.Value], ir.Value | None]:
        """Returns the values, scale and zero point, and what each row was first divided by."""
        row_scales = None
        if self._has_row_scales:  # The kernel takes one scale only, so the rows are first brought to one range.
            last_axis = add.constant(numpy.array([-1]))
            lowest = add("ReduceMin", x, last_axis)
            row_scales = add("Max", add("ReduceMax", x, last_axis), add("Neg", lowest), add.constant(_TINY))
            x = add("Mul", x, add("Reciprocal", row_scales))
        return add.several("DynamicQuantizeLinear", x, outputs=3), row_scales


def _quantized_weight(add: Inserter, weight: numpy.ndarray, is_shared: bool) -> list[ir.Value]:
    """Returns the values, scales and zero point of symmetric int8, with a scale for each output channel."""
    # Without VNNI, ONNX Runtime rewrites a weight of more than 7 bits for each user, and fails at the second.
    largest = 63 if is_shared else 127
    scales = numpy.maximum(numpy.abs(weight).max(axis=0) / largest, _TINY)
    values = numpy.rint(weight / scales).astype(numpy.int8, order="C")
    return [add.constant(values), add.constant(scales), add.constant(numpy.int8(0))]
