"""Splits long sums into stages.

The runtimes add up in fp32 from start to end. Over the ten million values of a GroupNorm on a song's chunk, that is
off by 4e-4, where PyTorch is off by 1e-7.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from bench_runner.backends.graph.calls import call, named_arguments

aten = torch.ops.aten
_LONG = 2**19  # values in one sum
_LONG_AXIS = 2**14  # values along one axis, beyond which the axis is split too


def in_stages(node: Node) -> Node | None:
    """What takes the node's place, if it has a long sum."""
    kind = getattr(node.target, "overloadpacket", None)
    if kind not in (aten.mean, aten.sum, aten.var, aten.std, aten.group_norm, aten.instance_norm, aten.layer_norm):
        return None
    arguments = named_arguments(node)
    x = next(iter(arguments.values()))
    shape = _shape(x)
    is_fp32 = x.meta["val"].dtype == node.meta["val"].dtype == torch.float32
    if not is_fp32 or not all(type(size) is int for size in shape):
        return None
    if kind in (aten.group_norm, aten.instance_norm):
        return _by_groups(node, x, arguments)
    if kind is aten.layer_norm:
        axes = range(len(shape) - len(arguments["normalized_shape"]), len(shape))
        if not _is_long(x, axes):
            return None
        return _scaled(node, _normalised(node, x, axes, arguments["eps"]), arguments)
    return _reduced(node, kind, x, arguments) if shape else None


def _reduced(node: Node, kind: Any, x: Node, arguments: dict[str, Any]) -> Node | None:
    """A sum, mean, variance or deviation in stages, if it is long."""
    shape = _shape(x)
    axes = [axis % len(shape) for axis in arguments.get("dim") or range(len(shape))]
    if not _is_long(x, axes):
        return None
    count = math.prod(shape[axis] for axis in axes)
    result = _mean(node, x, axes)
    if kind is aten.sum:
        result = call(node, aten.mul.Tensor, result, float(count))
    elif kind is not aten.mean:
        correction = arguments.get("unbiased", arguments.get("correction"))
        if correction is None:
            correction = 1
        variance = _mean_square(node, call(node, aten.sub.Tensor, x, result), axes)
        result = call(node, aten.mul.Tensor, variance, count / (count - correction))
        if kind is aten.std:
            result = call(node, aten.sqrt.default, result)
    return call(node, aten.reshape.default, result, _shape(node))


def _shape(x: Node) -> list[int]:
    return list(x.meta["val"].shape)


def _is_long(x: Node, axes: Sequence[int]) -> bool:
    return math.prod(_shape(x)[axis] for axis in axes) > _LONG


def _mean(origin: Node, x: Node, axes: Sequence[int]) -> Node:
    """The mean over those axes, which it keeps.

    Later stages scale and then sum, since a runtime would merge two means in a row.
    """
    shape = _shape(x)
    is_first = True
    for axis in sorted(axes, reverse=True):
        after = math.prod(shape[axis + 1 :])
        for length in _stage_lengths(shape[axis]):
            x = call(origin, aten.reshape.default, x, [-1, length, after] if after > 1 else [-1, length])
            if is_first:
                x = call(origin, aten.mean.dim, x, [1])
                is_first = False
            else:
                x = call(origin, aten.sum.dim_IntList, call(origin, aten.mul.Tensor, x, 1 / length), [1])
        shape[axis] = 1
    return call(origin, aten.reshape.default, x, shape)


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


def _scaled(origin: Node, x: Node, arguments: dict[str, Any], shape: Sequence[int] | None = None) -> Node:
    """Applies a norm's weight and bias, reshaped to `shape`."""
    for operator, parameter in ((aten.mul.Tensor, arguments["weight"]), (aten.add.Tensor, arguments["bias"])):
        if parameter is None:
            continue
        if shape:
            parameter = call(origin, aten.reshape.default, parameter, shape)
        x = call(origin, operator, x, parameter)
    return x


def _by_groups(norm: Node, x: Node, arguments: dict[str, Any]) -> Node | None:
    batch, channels, *dimensions = shape = _shape(x)
    groups = arguments.get("num_groups", channels)
    most = _LONG_AXIS if groups == channels else _LONG  # A lone channel gets one lane of a vector, not all of them.
    if math.prod(shape[1:]) // groups <= most or arguments.get("running_mean") is not None:
        return None
    grouped = call(norm, aten.reshape.default, x, [batch * groups, channels // groups, math.prod(dimensions)])
    normalised = call(norm, aten.reshape.default, _normalised(norm, grouped, [1, 2], arguments["eps"]), shape)
    return _scaled(norm, normalised, arguments, [channels, *[1] * len(dimensions)])
