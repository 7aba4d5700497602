"""The FLOPs and bytes of a kernel, from the inputs that torch's profiler has recorded.

Bytes are the least that the kernel must move: each input read once, and the output written once.
An operator that is no product counts one operation for each element, and one that only moves data counts none.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bench_runner.measure import flop_formulas


class Operand(NamedTuple):
    """A tensor, as far as the profiler knows it."""

    identity: int | None
    shape: list[int]
    strides: list[int]
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """An expanded axis takes no memory, and overlapping windows share theirs."""
        if not self.size:
            return 0
        axes = list(zip(self.shape, self.strides, strict=True))
        distinct = math.prod(length for length, stride in axes if stride)
        extent = 1 + sum((length - 1) * stride for length, stride in axes)
        return min(distinct, extent) * self.dtype.itemsize


@dataclass(frozen=True)
class PackedWeight:
    """The weight of a quantized layer, which the profiler cannot see."""

    shape: Sequence[int]
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()


class Work(NamedTuple):
    flops: int
    bytes: int
    family: str = ""  # of a product: matmul, conv, rnn or other. Each has its own switch for TF32.
    dtype: torch.dtype | None = None  # that a product computes in
    is_partial: bool = False  # The main tensor was not recorded, such as a nested one.


Inputs = Sequence[Any]  # operands, lists of them, numbers, lists of numbers, and None for anything else
Formula = Callable[[Inputs], Work]


def operands(inputs: Inputs) -> Iterator[Operand]:
    for value in inputs:
        if isinstance(value, Operand):
            yield value
        elif isinstance(value, list):
            yield from operands(value)


def _read_bytes(inputs: Inputs) -> int:
    return sum({operand.identity: operand.bytes for operand in operands(inputs)}.values())


def _each(values: Sequence[int], axes: int) -> list[int]:
    """torch lets one value stand for all axes."""
    if len(values) == 1:
        return [values[0]] * axes
    return list(values)


def _product(first: int, sums_batch: bool = False, is_transposed: bool = False, output_itemsize: int = 0) -> Formula:
    """Returns the formula of an operator whose two factors begin at the input `first`."""

    def formula(inputs: Inputs) -> Work:
        left = inputs[first]
        right = inputs[first + 1]
        columns = 1
        if len(right.shape) > 1:
            columns = right.shape[-2 if is_transposed else -1]
        outputs = math.prod(left.shape[int(sums_batch) : -1]) * columns
        moved = _read_bytes(inputs[: first + 2]) + outputs * (output_itemsize or left.dtype.itemsize)
        return Work(2 * left.size * columns, moved, "matmul", left.dtype)

    return formula


def _convolved(x: Sequence[int], weight: PackedWeight) -> list[int]:
    """Returns the shape of a convolution's output."""
    axes = len(x) - 2
    geometry = [_each(values, axes) for values in (weight.stride, weight.padding, weight.dilation)]
    output = [x[0], weight.shape[0]]
    for length, kernel, stride, padding, dilation in zip(x[2:], weight.shape[2:], *geometry, strict=True):
        output.append((length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1)
    return output


def _convolution(inputs: Inputs) -> Work:
    x, weight, _, strides, paddings, dilations, is_transposed, output_paddings, groups = inputs[:9]
    if is_transposed:
        geometry = [_each(values, len(x.shape) - 2) for values in (strides, paddings, dilations, output_paddings)]
        output = [x.shape[0], weight.shape[1] * groups]
        for length, kernel, *axis in zip(x.shape[2:], weight.shape[2:], *geometry, strict=True):
            stride, padding, dilation, extra = axis
            output.append((length - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1)
    else:
        output = _convolved(x.shape, PackedWeight(weight.shape, strides, paddings, dilations))
    flops = flop_formulas.convolution(x.shape, weight.shape, output, is_transposed)
    return Work(flops, _read_bytes(inputs) + math.prod(output) * x.dtype.itemsize, "conv", x.dtype)


def _convolution_backward(inputs: Inputs) -> Work:
    """The gradients of the input and of the weight each cost a forward pass, and read the other of the two."""
    gradient, x, weight = inputs[:3]
    gradients = sum(inputs[10][:2])
    flops = gradients * flop_formulas.convolution(x.shape, weight.shape, gradient.shape, is_transposed=inputs[7])
    return Work(flops, gradient.bytes + gradients * (x.bytes + weight.bytes), "conv", x.dtype)


def _attention(inputs: Inputs) -> Work:
    query, key, value = inputs[:3]
    output_bytes = math.prod(query.shape[:-1]) * value.shape[-1] * query.dtype.itemsize
    flops = flop_formulas.attention(query.shape, key.shape, value.shape)
    return Work(flops, _read_bytes(inputs) + output_bytes, "other", query.dtype)


def _attention_backward(inputs: Inputs) -> Work:
    query, key, value = inputs[1:4]
    flops = flop_formulas.attention_backward(query.shape, key.shape, value.shape)
    return Work(flops, _read_bytes(inputs) + query.bytes + key.bytes + value.bytes, "other", query.dtype)


def _rnn(x: Operand, weights: list[Operand], output_features: int) -> Work:
    flops = flop_formulas.rnn(x.shape, [weight.shape for weight in weights])
    output_bytes = math.prod(x.shape[:-1]) * output_features * x.dtype.itemsize
    return Work(flops, _read_bytes([x, weights]) + output_bytes, "rnn", x.dtype)


def _mkldnn_rnn(inputs: Inputs) -> Work:
    """One layer in one direction. Without biases, the weights are given again in their place."""
    return _rnn(inputs[0], list(inputs[1:3]), output_features=inputs[2].shape[-1])


def _cudnn_rnn(inputs: Inputs) -> Work:
    weights = inputs[1]
    return _rnn(inputs[0], weights, output_features=weights[1].shape[-1])


def _twice(forward: Formula) -> Formula:
    def formula(inputs: Inputs) -> Work:
        work = forward(inputs)
        return work._replace(flops=2 * work.flops, bytes=2 * work.bytes)

    return formula


def _complex_fft(inputs: Inputs) -> Work:
    x, axes = inputs[:2]
    return Work(flop_formulas.fft(x.shape, axes, is_real=False), 2 * x.bytes, "other", x.dtype)


def _real_fft(inputs: Inputs) -> Work:
    x, axes, _, is_one_sided = inputs[:4]
    output = list(x.shape)
    if is_one_sided:
        output[axes[-1]] = output[axes[-1]] // 2 + 1
    moved = x.bytes + 2 * math.prod(output) * x.dtype.itemsize
    return Work(flop_formulas.fft(x.shape, axes, is_real=True), moved, "other", x.dtype)


def _inverse_real_fft(inputs: Inputs) -> Work:
    x, axes, _, length = inputs[:4]
    output = list(x.shape)
    output[axes[-1]] = length
    moved = x.bytes + math.prod(output) * x.dtype.itemsize // 2
    return Work(flop_formulas.fft(output, axes, is_real=True), moved, "other", x.dtype)


def _copy(inputs: Inputs) -> Work:
    return Work(0, inputs[0].bytes + inputs[1].bytes)


def _fill(inputs: Inputs) -> Work:
    return Work(0, next(operands(inputs)).bytes)


def _random(inputs: Inputs) -> Work:
    target = next(operands(inputs))
    return Work(target.size, target.bytes)


def _rearrange(inputs: Inputs) -> Work:
    return Work(0, 2 * inputs[0].bytes)


def _concatenate(inputs: Inputs) -> Work:
    return Work(0, 2 * sum(operand.size * operand.dtype.itemsize for operand in inputs[0]))


def _index_select(inputs: Inputs) -> Work:
    """Only the chosen rows are read, however large the table."""
    table, axis, index = inputs[:3]
    return Work(0, index.bytes + 2 * index.size * table.size // table.shape[axis] * table.dtype.itemsize)


def _gather(inputs: Inputs) -> Work:
    table, _, index = inputs[:3]
    return Work(0, index.bytes + 2 * index.size * table.dtype.itemsize)


def _scatter(inputs: Inputs) -> Work:
    """In place, only the chosen part of the target is touched."""
    given = list(operands(inputs[1:]))
    elements = max(operand.size for operand in given)
    return Work(0, _read_bytes(given) + elements * inputs[0].dtype.itemsize)


def _embedding_bag(inputs: Inputs) -> Work:
    table, index, offsets = inputs[:3]
    row_bytes = table.shape[1] * table.dtype.itemsize
    return Work(index.size * table.shape[1], index.bytes + (index.size + offsets.size) * row_bytes)


def _embedding_backward(inputs: Inputs) -> Work:
    """The gradient of the whole table is written."""
    gradient, index, rows = inputs[:3]
    return Work(gradient.size, gradient.bytes + index.bytes + rows * gradient.shape[-1] * gradient.dtype.itemsize)


def _picked_loss(inputs: Inputs) -> Work:
    scores, targets = inputs[:2]
    return Work(targets.size, targets.bytes + targets.size * scores.dtype.itemsize)


def _reduction(inputs: Inputs) -> Work:
    """The output is left out, since it is smaller by the length of the axes."""
    return Work(inputs[0].size, inputs[0].bytes)


def _resized(inputs: Inputs) -> Work:
    x, lengths = inputs[:2]
    outputs = math.prod(x.shape[: -len(lengths)]) * math.prod(lengths)
    return Work(max(x.size, outputs), x.bytes + outputs * x.dtype.itemsize)


def _pooling(axes: int) -> Formula:
    def formula(inputs: Inputs) -> Work:
        """The output's size is taken from the stride alone."""
        x, kernel, stride = inputs[:3]
        outputs = x.size // math.prod(_each(stride or kernel, axes))
        return Work(outputs * math.prod(_each(kernel, axes)), x.bytes + outputs * x.dtype.itemsize)

    return formula


def _table(formulas: dict[str, Formula]) -> dict[str, Formula]:
    return {f"aten::{name}": formula for names, formula in formulas.items() for name in names.split()}


_FUSED_ATTENTION = [
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
]
FORMULAS = _table(
    {
        "mm bmm mv dot vdot": _product(first=0),
        "addmm addmm_ _addmm_activation baddbmm baddbmm_ addmv addmv_": _product(first=1),
        "addbmm addbmm_": _product(first=1, sums_batch=True),
        "_int_mm": _product(first=0, output_itemsize=4),
        "_scaled_mm": _product(first=0, output_itemsize=2),
        "_weight_int8pack_mm": _product(first=0, is_transposed=True),
        "convolution _convolution": _convolution,
        "convolution_backward": _convolution_backward,
        " ".join(_FUSED_ATTENTION): _attention,
        " ".join(f"{name}_backward" for name in _FUSED_ATTENTION): _attention_backward,
        "mkldnn_rnn_layer": _mkldnn_rnn,
        "mkldnn_rnn_layer_backward": _twice(_mkldnn_rnn),
        "_cudnn_rnn": _cudnn_rnn,
        "_cudnn_rnn_backward": _twice(_cudnn_rnn),
        "_fft_c2c": _complex_fft,
        "_fft_r2c": _real_fft,
        "_fft_c2r": _inverse_real_fft,
        "copy_": _copy,
        "fill_ zero_": _fill,
        "bernoulli_ uniform_ normal_ random_ exponential_": _random,
        "flip roll pixel_shuffle pixel_unshuffle channel_shuffle": _rearrange,
        "cat": _concatenate,
        "index_select": _index_select,
        "gather": _gather,
        "scatter_ scatter_add_ scatter_reduce_ index_add_ index_copy_ _index_put_impl_": _scatter,
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
        "embedding_dense_backward": _embedding_backward,
        "nll_loss_forward nll_loss2d_forward": _picked_loss,
        "sum nansum mean prod var std var_mean std_mean norm linalg_vector_norm": _reduction,
        "max min amax amin aminmax argmax argmin any all topk": _reduction,
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bicubic2d": _resized,
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _resized,
        "adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d": _resized,
        "max_pool1d": _pooling(axes=1),
        "max_pool2d_with_indices avg_pool2d": _pooling(axes=2),
        "max_pool3d_with_indices avg_pool3d": _pooling(axes=3),
    }
)
_PREDICATES = {f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "logical_not")}


def light_work(name: str, inputs: Inputs, is_pointwise: bool) -> Work:
    """Returns the work of an operator without a formula. Its output is taken to be as large as its largest input."""
    given = list(operands(inputs))
    if not given:
        return Work(0, 0, is_partial=True)
    largest = max(given, key=lambda operand: (operand.size, operand.dtype.itemsize))
    outputs = largest.size
    if is_pointwise:
        axes = max(len(operand.shape) for operand in given)
        padded = [[1] * (axes - len(operand.shape)) + operand.shape for operand in given]
        outputs = math.prod(max(lengths) for lengths in zip(*padded, strict=True))
    itemsize = 1 if name in _PREDICATES else largest.dtype.itemsize
    return Work(outputs, _read_bytes(given) + outputs * itemsize, is_partial=inputs[0] is None)


def indexing_work(table: Operand, output: Sequence[int]) -> Work:
    return Work(0, 2 * math.prod(output) * table.dtype.itemsize)


def quantized_work(name: str, x: Operand, weight: PackedWeight) -> Work:
    if weight.stride:
        output = _convolved(x.shape, weight)
        flops = flop_formulas.convolution(x.shape, weight.shape, output, is_transposed=False)
    else:
        output = [*x.shape[:-1], weight.shape[0]]
        flops = 2 * math.prod(output) * weight.shape[1]
    activation_bytes = x.bytes + math.prod(output) * x.dtype.itemsize
    if name.endswith("fp16"):  # Only the weights are stored in 16 bits.
        return Work(flops, activation_bytes + 2 * math.prod(weight.shape), "other", torch.float32)
    return Work(flops, activation_bytes + math.prod(weight.shape), "other", torch.int8)


def packed_weight(layer: Any) -> PackedWeight | None:
    """Returns the geometry of one of torch's quantized layers. An RNN's matrices count as one."""
    if not any(".quantized" in cls.__module__ for cls in type(layer).__mro__):
        return None
    if hasattr(layer, "in_features"):
        return PackedWeight((layer.out_features, layer.in_features))
    if hasattr(layer, "in_channels") and not layer.transposed:
        shape = (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size)
        return PackedWeight(shape, layer.stride, layer.padding, layer.dilation)
    if getattr(layer, "mode", None) in ("LSTM", "GRU"):
        gates = 4 if layer.mode == "LSTM" else 3
        outputs = layer.hidden_size * (1 + layer.bidirectional)
        inputs = layer.input_size + (layer.num_layers - 1) * outputs + layer.num_layers * layer.hidden_size
        return PackedWeight((outputs, gates * inputs))
    return None
