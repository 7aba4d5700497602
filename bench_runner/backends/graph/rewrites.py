"""Rewrites calls of a captured graph as others that give the same values, and that the runtimes do better on."""

import math
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from bench_runner.backends.graph import long_sums
from bench_runner.backends.graph.calls import arguments, call

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)


def rewrite_for_runtimes(graph: Graph, weights: Collection[Node]) -> None:
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in _VIEWS:  # A runtime returns other strides than those that were traced.
            node.target = aten.reshape.default
        else:
            rewrite = _REWRITES.get(node.target)
            with graph.inserting_before(node):
                result = rewrite(node, weights) if rewrite else long_sums.in_stages(node)
                if result:
                    node.replace_all_uses_with(result)
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or "assert" in str(node.target))


def _transpose_in_advance(linear: Node, weights: Collection[Node]) -> Node | None:
    """A linear layer as a product. The ONNX exporter would transpose the weight itself, and lose its layer's name."""
    x, weight, bias = arguments(linear)
    if weight not in weights:
        return None
    product = call(linear, aten.matmul.default, x, call(linear, aten.t.default, weight))
    return call(linear, aten.add.Tensor, product, bias) if bias else product


def _convolve_each_half(glu: Node, weights: Collection[Node]) -> Node | None:
    """A convolution and its GLU as two convolutions.

    Halving the weights costs nothing at run time. Halving the output is a copy, and a change of layout.
    """
    convolution, axis = arguments(glu)
    if convolution.target not in _CONVOLUTIONS or len(convolution.users) > 1:
        return None
    x, weight, bias, *geometry, groups = arguments(convolution)
    shape = weight.meta["val"].shape
    if weight not in weights or groups != 1 or axis % len(shape) != 1 or x.meta["val"].dim() != len(shape):
        return None

    def half(start: int) -> Node:
        end = start + shape[0] // 2
        half_weight = call(glu, aten.slice.Tensor, weight, 0, start, end)
        half_bias = bias and call(glu, aten.slice.Tensor, bias, 0, start, end)
        return call(convolution, convolution.target, x, half_weight, half_bias, *geometry)

    return call(glu, aten.mul.Tensor, half(0), call(glu, aten.sigmoid.default, half(shape[0] // 2)))


def _zero_where_nothing_is_seen(attention: Node, weights: Collection[Node]) -> Node | None:
    """A query whose keys are all masked gives zeros in PyTorch, and the mean of the values or NaN in a runtime."""
    mask = arguments(attention)[3]
    if mask is None:
        return None
    is_allowed = mask if mask.meta["val"].dtype == torch.bool else call(attention, aten.gt.Scalar, mask, -math.inf)
    sees_a_key = call(attention, aten.any.dim, is_allowed, -1, True)
    attended = attention.graph.node_copy(attention)
    return call(attention, aten.where.ScalarOther, sees_a_key, attended, 0.0)


_REWRITES = {
    aten.linear.default: _transpose_in_advance,
    aten.glu.default: _convolve_each_half,
    aten.scaled_dot_product_attention.default: _zero_where_nothing_is_seen,
}
