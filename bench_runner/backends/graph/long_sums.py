"""Splits long sums into stages.

The runtimes add up in fp32 from start to end. Over the ten million values of a GroupNorm on a song's chunk, that is
off by 4e-4, where PyTorch is off by 1e-7.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from bench_runner.backends.graph.calls import call, correction_of, name_of, named_arguments
from bench_runner.backends.graph.sizes import InputSizes, Size, same_size, traced_size, user_inputs
from bench_runner.portable.shapes import ShapeRange

aten = torch.ops.aten
_LONG = 2**19  # values in one sum
_LONG_AXIS = 2**14  # values along one axis, beyond which the axis is split too
_PIECE = 2**8  # values in the first stage along a dynamic axis
_BY_GROUPS = ("group_norm", "instance_norm")


def in_stages(node: Node, sizes: InputSizes) -> Node | None:
    """What takes the node's place, if it has a long sum in the largest call."""
    lengths = _length_and_limit(node, sizes)
    if lengths is None or sizes.most(lengths[0]) <= lengths[1]:
        return None
    arguments = named_arguments(node)
    x = node.all_input_nodes[0]
    if name_of(node) in _BY_GROUPS:
        return _by_groups(node, x, arguments)
    if name_of(node) == "layer_norm":
        return _scaled(node, _normalised(node, x, _summed_axes(node), arguments["eps"]), arguments)
    return _reduced(node, x)


def conditions_in(program: ExportedProgram, shapes: ShapeRange) -> list[str]:
    """For each sum whose length is dynamic, the condition on the axes' sizes under which it is long."""
    sizes = InputSizes(user_inputs(program), shapes)
    sums = filter(None, (_length_and_limit(node, sizes) for node in program.graph.nodes))
    return sorted({f"({sizes.text(length)}) > {limit}" for length, limit in sums if not isinstance(length, int)})


def _length_and_limit(node: Node, sizes: InputSizes) -> tuple[Size, int] | None:
    """How many values each of a call's sums has, and the most that need no stages. None if it cannot be staged."""
    name = name_of(node)
    if name not in ("mean", "sum", "var", "std", "layer_norm", *_BY_GROUPS):
        return None
    x = node.all_input_nodes[0]
    shape = _shape(x)
    is_fp32 = x.meta["val"].dtype == node.meta["val"].dtype == torch.float32
    if not is_fp32 or not shape or not all(map(sizes.can_compute, shape)):
        return None
    if name not in _BY_GROUPS:
        return math.prod(shape[axis] for axis in _summed_axes(node)), _LONG
    arguments = named_arguments(node)
    if arguments.get("running_mean") is not None:
        return None
    channels = shape[1]
    groups = arguments.get("num_groups", channels)
    # A lone channel gets one lane of a vector, not all of them.
    return math.prod(shape[1:]) // groups, _LONG_AXIS if same_size(groups, channels) else _LONG


def _summed_axes(node: Node) -> list[int]:
    arguments = named_arguments(node)
    rank = len(_shape(node.all_input_nodes[0]))
    if name_of(node) == "layer_norm":
        return list(range(rank - len(arguments["normalized_shape"]), rank))
    return [axis % rank for axis in arguments.get("dim") or range(rank)]


def _reduced(node: Node, x: Node) -> Node:
    """A sum, mean, variance or deviation in stages."""
    name = name_of(node)
    axes = _summed_axes(node)
    count: Any = math.prod(_shape(x)[axis] for axis in axes)
    result = _mean(node, x, axes)
    if name == "sum":
        result = call(node, aten.mul.Tensor, result, count)
    elif name != "mean":
        variance = _mean_square(node, call(node, aten.sub.Tensor, x, result), axes)
        result = call(node, aten.div.Tensor, call(node, aten.mul.Tensor, variance, count), count - correction_of(node))
        if name == "std":
            result = call(node, aten.sqrt.default, result)
    return call(node, aten.reshape.default, result, _shape(node))


def _shape(x: Node) -> list[Size]:
    return list(x.meta["val"].shape)


def _mean(origin: Node, x: Node, axes: Sequence[int]) -> Node:
    """The mean over those axes, which it keeps.

    Later stages scale and then sum, since a runtime would merge two means in a row.
    """
    shape = _shape(x)
    is_first = True
    for axis in sorted(axes, reverse=True):
        after = math.prod(shape[axis + 1 :])
        rest = [] if same_size(after, 1) else [after]
        size = shape[axis]
        lengths = []
        if isinstance(size, int):
            lengths = _stage_lengths(size)
        else:
            x = _dynamic_mean(origin, call(origin, aten.reshape.default, x, [math.prod(shape[:axis]), size, *rest]))
            is_first = False
        for length in lengths:
            x = call(origin, aten.reshape.default, x, [-1, length, *rest])
            if is_first:
                x = call(origin, aten.mean.dim, x, [1])
                is_first = False
            else:
                x = call(origin, aten.sum.dim_IntList, call(origin, aten.mul.Tensor, x, 1 / length), [1])
        shape[axis] = 1
    return call(origin, aten.reshape.default, x, shape)


def _dynamic_mean(origin: Node, x: Node) -> Node:
    """The mean over the second axis, which has no known factors. A long one is padded with zeros, to whole pieces."""
    before, size, *rest = _shape(x)
    if traced_size(size) < 8 * _PIECE:  # Padding would add much to the work.
        return call(origin, aten.div.Tensor, call(origin, aten.sum.dim_IntList, x, [1]), size)
    pieces = (size + _PIECE - 1) // _PIECE
    x = call(origin, aten.constant_pad_nd.default, x, [0, 0] * len(rest) + [0, pieces * _PIECE - size])
    x = call(origin, aten.reshape.default, x, [before, pieces, _PIECE, *rest])
    x = call(origin, aten.div.Tensor, call(origin, aten.sum.dim_IntList, x, [2]), size)
    return call(origin, aten.sum.dim_IntList, x, [1])


def _stage_lengths(size: int) -> list[int]:
    """The factors of an axis's size, each of which is one stage. A long axis gets two that are as equal as can be."""
    pieces = 1
    if size > _LONG_AXIS:
        pieces = next(count for count in range(math.isqrt(size), 0, -1) if size % count == 0)
    return [length for length in (size // pieces, pieces) if length > 1]


def _mean_square(origin: Node, x: Node, axes: Sequence[int]) -> Node:
    return _mean(origin, call(origin, aten.mul.Tensor, x, x), axes)


def _normalised(origin: Node, x: Node, axes: Sequence[int], eps: float) -> Node:
    centred = call(origin, aten.sub.Tensor, x, _mean(origin, x, axes))
    variance = call(origin, aten.add.Tensor, _mean_square(origin, centred, axes), eps)
    return call(origin, aten.mul.Tensor, centred, call(origin, aten.rsqrt.default, variance))


def _scaled(origin: Node, x: Node, arguments: dict[str, Any], shape: Sequence[Size] | None = None) -> Node:
    """Applies a norm's weight and bias, reshaped to `shape`."""
    for operator, parameter in ((aten.mul.Tensor, arguments["weight"]), (aten.add.Tensor, arguments["bias"])):
        if parameter is None:
            continue
        if shape:
            parameter = call(origin, aten.reshape.default, parameter, shape)
        x = call(origin, operator, x, parameter)
    return x


def _by_groups(norm: Node, x: Node, arguments: dict[str, Any]) -> Node:
    batch, channels, *dimensions = shape = _shape(x)
    groups = arguments.get("num_groups", channels)
    grouped = call(norm, aten.reshape.default, x, [batch * groups, channels // groups, math.prod(dimensions)])
    normalised = call(norm, aten.reshape.default, _normalised(norm, grouped, [1, 2], arguments["eps"]), shape)
    return _scaled(norm, normalised, arguments, [channels, *[1] * len(dimensions)])
