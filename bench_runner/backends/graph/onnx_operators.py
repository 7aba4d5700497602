"""Writes common calls with the operators that the ONNX converter has. Any other makes it trace the whole part again."""

import math

import torch
from torch.fx import Node

from bench_runner.backends.graph.calls import arguments, call, correction_of, name_of, named_arguments
from bench_runner.backends.graph.sizes import InputSizes

aten = torch.ops.aten
_SYNONYMS = {
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Tensor: aten.bitwise_or.Tensor,
    aten.__xor__.Tensor: aten.bitwise_xor.Tensor,
}
_POOLS = {"adaptive_avg_pool1d": 1, "adaptive_avg_pool2d": 2, "adaptive_avg_pool3d": 3}
_TRANSPOSED = {"conv_transpose1d": 1, "conv_transpose2d": 2, "conv_transpose3d": 3}


def in_onnx_operators(node: Node, sizes: InputSizes) -> Node | None:
    """What takes the node's place, if it is such a call."""
    name = name_of(node)
    if node.target in _SYNONYMS:
        return call(node, _SYNONYMS[node.target], *node.args)
    if name in _POOLS and all(type(size) is int and size == 1 for size in arguments(node)[1]):
        return call(node, aten.mean.dim, node.args[0], list(range(-_POOLS[name], 0)), True)
    if name in _TRANSPOSED:
        return _as_convolution(node, _TRANSPOSED[name])
    if name in ("var", "std"):
        return _as_means(node, sizes)
    if name == "square":
        return call(node, aten.mul.Tensor, node.args[0], node.args[0])
    if node.target is aten.rsub.Scalar and _is_fp32(node) and arguments(node)[2] == 1:
        return call(node, aten.add.Tensor, call(node, aten.neg.default, node.args[0]), node.args[1])
    return None


def _is_fp32(node: Node) -> bool:
    return bool(node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype == torch.float32)


def _as_means(node: Node, sizes: InputSizes) -> Node | None:
    """A variance or a standard deviation."""
    x = node.all_input_nodes[0]
    shape = x.meta["val"].shape
    if not shape or not _is_fp32(node) or not all(map(sizes.can_compute, shape)):
        return None
    named = named_arguments(node)
    axes = list(named.get("dim") or range(len(shape)))
    centred = call(node, aten.sub.Tensor, x, call(node, aten.mean.dim, x, axes, True))
    squares = call(node, aten.mul.Tensor, centred, centred)
    total = call(node, aten.sum.dim_IntList, squares, axes, bool(named.get("keepdim")))
    result = call(node, aten.div.Tensor, total, math.prod(shape[axis] for axis in axes) - correction_of(node))
    if name_of(node) == "std":
        return call(node, aten.sqrt.default, result)
    return result


def _as_convolution(node: Node, dimensions: int) -> Node | None:
    x, weight, bias, *_ = arguments(node)
    if x.meta["val"].dim() != dimensions + 2:
        return None
    named = named_arguments(node)

    def for_each_axis(key: str) -> list[int]:
        values = named[key] if isinstance(named[key], list | tuple) else [named[key]]
        return list(values) * (dimensions // len(values))

    geometry = map(for_each_axis, ("stride", "padding", "dilation"))
    output_padding = for_each_axis("output_padding")
    return call(node, aten.convolution.default, x, weight, bias, *geometry, True, output_padding, named["groups"])
