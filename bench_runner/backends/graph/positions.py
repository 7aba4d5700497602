"""Recognizes the indices that only count positions, as those do from which transformers builds its masks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bench_runner.backends.graph.calls import arguments, name_of
from bench_runner.backends.graph.sizes import same_size

aten = torch.ops.aten
RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "clone", "alias", "lift_fresh_copy")
_TAKES_SOME = (*RESHAPES, "slice", "select", "expand")  # Each value of the result is one of the input's.


def counted_length(index: Node) -> Any:
    """The `n` of an index that holds 0, 1, ... n-1 in some shape. None for any other."""
    while _keeps_values(index):
        index = index.all_input_nodes[0]
    if name_of(index) != "arange" or index.meta["val"].dtype != torch.int64:
        return None
    if index.target is not aten.arange.default and not _is_number(index.args[0], 0):
        return None
    if index.target is aten.arange.start_step and not _is_number(arguments(index)[2], 1):
        return None
    return index.meta["val"].numel()


def _is_number(argument: Any, number: int) -> bool:
    return type(argument) is int and argument == number


def _keeps_values(node: Node) -> bool:
    name = name_of(node)
    if name not in (*RESHAPES, "slice", "add") or node.target is aten.view.dtype:
        return False
    if name == "add":
        return _is_number(node.args[1], 0)
    return same_size(node.meta["val"].numel(), node.all_input_nodes[0].meta["val"].numel())


def is_within(index: Node, size: Any, constants: Mapping[Node, Tensor]) -> bool:
    """Whether the graph plainly shows that each value of the index is at least 0, and below the size."""
    while counted_length(index) is None and name_of(index) in _TAKES_SOME and index.target is not aten.view.dtype:
        index = index.all_input_nodes[0]
    if index in constants and isinstance(size, int):
        return bool(((constants[index] >= 0) & (constants[index] < size)).all())
    length = counted_length(index)
    return length is not None and same_size(length, size)


def index_as_reshape(node: Node) -> bool:
    """Whether a call of `index` takes every value of its input once, and in order."""
    x, indices = arguments(node)
    shape = x.meta["val"].shape
    if len(indices) != len(shape) or None in indices:
        return False
    axes = []
    for index, size in zip(indices, shape, strict=True):
        length = counted_length(index)
        if length is None or not same_size(length, size):
            return False
        index_shape = index.meta["val"].shape
        long_axes = [axis - len(index_shape) for axis, side in enumerate(index_shape) if not same_size(side, 1)]
        if len(long_axes) > 1:
            return False
        axes += long_axes
    return axes == sorted(set(axes))
