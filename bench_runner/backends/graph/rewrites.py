"""Rewrites calls of a captured graph as others that give the same values, and that the runtimes do better on."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from bench_runner.backends.graph import attention, long_sums
from bench_runner.backends.graph.calls import arguments, call
from bench_runner.backends.graph.onnx_operators import in_onnx_operators
from bench_runner.backends.graph.positions import index_as_reshape
from bench_runner.backends.graph.sizes import InputSizes, expression_of
from bench_runner.backends.graph.unused_positions import skip_unused_positions

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_MAY_DO_NOTHING = (aten.reshape.default, aten.slice.Tensor, aten.expand.default)
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)


def rewrite_for_runtimes(graph: Graph, weights: Collection[Node], sizes: InputSizes) -> None:
    for node in list(graph.nodes):
        _simplify(node, sizes)
    attention.shrink_masks(graph)
    _drop_unused(graph)
    skip_unused_positions(graph, sizes)
    attention.zero_where_nothing_is_seen(graph)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            result = long_sums.in_stages(node, sizes) or in_onnx_operators(node, sizes)
            if node.target in _REWRITES:
                result = _REWRITES[node.target](node, weights)
            if result:
                node.replace_all_uses_with(result)
    _drop_unused(graph)


def _drop_unused(graph: Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or "assert" in str(node.target))


def _simplify(node: Node, sizes: InputSizes) -> None:
    if node.target is aten._assert_tensor_metadata.default:
        node.graph.erase_node(node)
        return
    if node.target in _VIEWS:  # A runtime returns other strides than those that were traced.
        node.target = aten.reshape.default
    elif node.target is aten.index.Tensor and index_as_reshape(node):
        shape = list(node.meta["val"].shape)
        if all(map(sizes.can_compute, shape)) and not _is_returned(node):
            node.target = aten.reshape.default
            node.args = (node.args[0], shape)
    if node.target in _MAY_DO_NOTHING and not _is_returned(node):
        source = node.all_input_nodes[0]
        if list(map(expression_of, source.meta["val"].shape)) == list(map(expression_of, node.meta["val"].shape)):
            node.replace_all_uses_with(source)


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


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


_REWRITES = {aten.linear.default: _transpose_in_advance, aten.glu.default: _convolve_each_half}
