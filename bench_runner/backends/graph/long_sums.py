"""Splits long sums into stages.

The runtimes add up in fp32 from start to end. Over the ten million values of a GroupNorm on a song's chunk, that is
off by 4e-4, where PyTorch is off by 1e-7.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from bench_runner.backends.graph.calls import arguments, call

aten = torch.ops.aten
_LONG, _LONG_AXIS = 2**19, 2**14


def in_stages(node: Node) -> Node | None:
    """What takes the node's place, if it has a long sum."""
    kind = getattr(node.target, "overloadpacket", None)
    if kind not in (aten.mean, aten.sum, aten.var, aten.std, aten.group_norm, aten.instance_norm, aten.layer_norm):
        return None
    names = (one.name for one in node.target._schema.arguments)  # type: ignore[union-attr]
    given = dict(zip(names, values := arguments(node), strict=True))
    x, shape = values[0], _shape(values[0])
    if not (x.meta["val"].dtype == node.meta["val"].dtype == torch.float32 and all(type(one) is int for one in shape)):
        return None
    if kind in (aten.group_norm, aten.instance_norm):
        return _by_groups(node, x, given)
    if kind is aten.layer_norm:
        axes = range(len(shape) - len(given["normalized_shape"]), len(shape))
        return _scaled(node, _normalised(node, x, axes, given["eps"]), given) if _is_long(x, axes) else None
    axes = [axis % len(shape) for axis in given.get("dim") or range(len(shape))] if shape else []  # type: ignore[assignment]
    if not _is_long(x, axes):
        return None
    result, count = _mean(node, x, axes), math.prod(shape[axis] for axis in axes)
    if kind is aten.sum:
        result = call(node, aten.mul.Tensor, result, float(count))
    elif kind is not aten.mean:
        correction = given.get("unbiased", given.get("correction"))
        variance = _mean_square(node, call(node, aten.sub.Tensor, x, result), axes)
        result = call(node, aten.mul.Tensor, variance, count / (count - (1 if correction is None else correction)))
        result = call(node, aten.sqrt.default, result) if kind is aten.std else result
    return call(node, aten.reshape.default, result, _shape(node))


def _shape(x: Node) -> list[int]:
    return list(x.meta["val"].shape)


def _is_long(x: Node, axes: Sequence[int]) -> bool:
    return math.prod(_shape(x)[axis] for axis in axes) > _LONG


def _mean(origin: Node, x: Node, axes: Sequence[int]) -> Node:
    """It keeps the axes. Later stages scale and then sum, since a runtime would merge two means in a row."""
    shape, is_first = _shape(x), True
    for axis in sorted(axes, reverse=True):
        size, after = shape[axis], math.prod(shape[axis + 1 :])
        pieces = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0) if size > _LONG_AXIS else 1
        for length in (one for one in (size // pieces, pieces) if one > 1):
            x = call(origin, aten.reshape.default, x, [-1, length, *[after] * (after > 1)])
            if is_first:
                x, is_first = call(origin, aten.mean.dim, x, [1]), False
            else:
                x = call(origin, aten.sum.dim_IntList, call(origin, aten.mul.Tensor, x, 1 / length), [1])
        shape[axis] = 1
    return call(origin, aten.reshape.default, x, shape)


def _mean_square(origin: Node, x: Node, axes: Sequence[int]) -> Node:
    return _mean(origin, call(origin, aten.mul.Tensor, x, x), axes)


def _normalised(origin: Node, x: Node, axes: Sequence[int], eps: float) -> Node:
    centred = call(origin, aten.sub.Tensor, x, _mean(origin, x, axes))
    variance = call(origin, aten.add.Tensor, _mean_square(origin, centred, axes), eps)
    return call(origin, aten.mul.Tensor, centred, call(origin, aten.rsqrt.default, variance))


def _scaled(origin: Node, x: Node, given: dict[str, Any], shape: Sequence[int] | None = None) -> Node:
    for operator, own in ((aten.mul.Tensor, given["weight"]), (aten.add.Tensor, given["bias"])):
        if own is not None:
            x = call(origin, operator, x, call(origin, aten.reshape.default, own, shape) if shape else own)
    return x


def _by_groups(norm: Node, x: Node, given: dict[str, Any]) -> Node | None:
    batch, channels, *sides = shape = _shape(x)
    groups = given.get("num_groups", channels)
    most = _LONG_AXIS if groups == channels else _LONG  # A lone channel gets one lane of a vector, not all of them.
    if math.prod(shape[1:]) // groups <= most or given.get("running_mean") is not None:
        return None
    grouped = call(norm, aten.reshape.default, x, [batch * groups, channels // groups, math.prod(sides)])
    normalised = call(norm, aten.reshape.default, _normalised(norm, grouped, [1, 2], given["eps"]), shape)
    return _scaled(norm, normalised, given, [channels, *[1] * len(sides)])
