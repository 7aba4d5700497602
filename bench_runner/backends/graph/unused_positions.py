"""Moves a constant slice up through the calls that treat each position alone, so that the rest is never computed.

A classifier reads one position of its last block. There, only the keys and values are needed for the other positions.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from bench_runner.backends.graph.calls import arguments, call, fake_result, is_elementwise, name_of, named_arguments
from bench_runner.backends.graph.sizes import InputSizes, same_size

aten = torch.ops.aten
_PRODUCTS = ("linear", "matmul", "bmm", "mm", "scaled_dot_product_attention")
_QUERY_AND_MASK = (0, 3)  # their places among attention's arguments
Axes = dict[int, int]  # by an argument's place, its axis that corresponds to one of the result. Others are read whole.


@dataclass(frozen=True)
class _Window:
    """The positions of one axis that are used."""

    axis: int
    start: int  # negative if it counts from the end
    length: int

    def slice_of(self, origin: Node, x: Node) -> Node:
        end = self.start + self.length
        return call(origin, aten.slice.Tensor, x, self.axis, self.start, end or 2**63 - 1)


def skip_unused_positions(graph: Graph, sizes: InputSizes) -> None:
    for node in reversed(list(graph.nodes)):
        window = _window_taken_by(node, sizes)
        if window:
            _narrow_before(node, window, sizes)


def _window_taken_by(node: Node, sizes: InputSizes) -> _Window | None:
    """The window of a `select` or a `slice`, if it is constant and leaves out most of the axis."""
    if node.target not in (aten.select.int, aten.slice.Tensor):
        return None
    x, axis, start, *rest = arguments(node)
    shape = x.meta["val"].shape
    axis %= len(shape)
    length = 1
    if node.target is aten.slice.Tensor:
        start = 0 if start is None else start
        length = node.meta["val"].shape[axis]
        if not (type(rest[1]) is int and rest[1] == 1):
            return None
    if type(start) is not int or type(length) is not int or not sizes.follows(shape[axis]):
        return None
    if not length or max(2 * length, abs(start)) > sizes.most(shape[axis]):
        return None
    return _Window(axis, start, length)


def _narrow_before(taker: Node, window: _Window, sizes: InputSizes) -> None:
    """Narrows each call of which only the taker's window is used, if that spares a matrix product."""
    narrowed: dict[Node, tuple[_Window, Axes]] = {taker: (window, {0: window.axis})}
    waiting = set(taker.all_input_nodes)
    node = taker
    while waiting:
        node = node.prev
        if node not in waiting:
            continue
        waiting.remove(node)
        axis = _only_axis_used(node, narrowed)
        axes = None if axis is None else _axes_of_arguments(node, axis, sizes)
        if axis is not None and axes:
            narrowed[node] = replace(window, axis=axis), axes
            waiting.update(node.all_input_nodes)
    if not any(name_of(node) in _PRODUCTS for node in narrowed):
        return
    del narrowed[taker]
    for node, (kept, axes) in reversed(narrowed.items()):
        _narrow(node, kept, {place: axis for place, axis in axes.items() if node.args[place] not in narrowed})
    if taker.target is aten.select.int:
        taker.update_arg(2, 0)
    else:
        taker.replace_all_uses_with(taker.all_input_nodes[0])
        taker.graph.erase_node(taker)


def _only_axis_used(node: Node, narrowed: dict[Node, tuple[_Window, Axes]]) -> int | None:
    """The axis on which every use of the node takes only the window. None if a use needs more."""
    used: set[int | None] = set()
    for user in node.users:
        if user not in narrowed or any(value is node for value in user.kwargs.values()):
            return None
        _, axes = narrowed[user]
        used |= {axes.get(place) for place, argument in enumerate(user.args) if argument is node}
    return used.pop() if len(used) == 1 else None


def _narrow(node: Node, window: _Window, to_slice: Axes) -> None:
    with node.graph.inserting_before(node):
        for place, axis in to_slice.items():
            source: Any = node.args[place]
            node.update_arg(place, replace(window, axis=axis).slice_of(node, source))
    if node.target is aten.reshape.default:
        shape = list(node.meta["val"].shape)
        shape[window.axis] = window.length
        node.update_arg(1, shape)
    node.meta = node.meta | {"val": fake_result(node)}


def _axes_of_arguments(node: Node, axis: int, sizes: InputSizes) -> Axes | None:
    """None unless each position along that axis of the result needs only the same position of the arguments."""
    name = name_of(node)
    if not name or not isinstance(node.meta["val"], Tensor) or not node.all_input_nodes:
        return None
    rank = node.meta["val"].dim()
    named = named_arguments(node)
    if is_elementwise(node):
        has_tensor_keywords = any(isinstance(value, Node) for value in node.kwargs.values())
        return None if has_tensor_keywords else _broadcast(node, axis, range(len(node.args)))
    if name == "scaled_dot_product_attention":
        if axis != rank - 2 or named["is_causal"] or named["dropout_p"] or node.kwargs.get("attn_mask"):
            return None
        return _broadcast(node, axis, [place for place in _QUERY_AND_MASK if place < len(node.args)])
    if name in ("matmul", "bmm", "mm"):
        left, right = (argument.meta["val"].dim() for argument in arguments(node)[:2])
        if min(left, right) >= 2 and (axis == rank - 2 or (right == 2 and axis < rank - 2)):
            return {0: axis - rank + left}
        return None
    if name == "transpose":
        first, second = (named[key] % rank for key in ("dim0", "dim1"))
        return {0: {first: second, second: first}.get(axis, axis)}
    if name == "permute":
        return {0: named["dims"][axis] % rank}
    if node.target is aten.reshape.default:
        return _through_reshape(node, axis, sizes)
    mixed = _mixed_axes(name, named, rank)
    return None if mixed is None or axis in mixed else {0: axis}


def _mixed_axes(name: str, named: dict[str, Any], rank: int) -> list[int] | None:
    """The axes along which a call mixes values, if it leaves the others as they are."""
    if name == "linear":
        return [rank - 1] if named["weight"].meta["val"].dim() == 2 else None
    if name in ("layer_norm", "rms_norm"):
        return list(range(rank - len(named["normalized_shape"]), rank))
    if name in ("softmax", "_softmax", "log_softmax", "slice"):
        return [named["dim"] % rank]
    if name in ("mean", "sum") and named.get("keepdim") and named.get("dim"):
        return [axis % rank for axis in named["dim"]]
    return None


def _broadcast(node: Node, axis: int, places: Iterable[int]) -> Axes:
    rank = node.meta["val"].dim()
    axes = {}
    for place in places:
        argument = node.args[place]
        if not isinstance(argument, Node) or not isinstance(argument.meta["val"], Tensor):
            continue
        shape = argument.meta["val"].shape
        aligned = axis - rank + len(shape)
        if aligned >= 0 and not same_size(shape[aligned], 1):
            axes[place] = aligned
    return axes


def _through_reshape(node: Node, axis: int, sizes: InputSizes) -> Axes | None:
    """A reshape keeps an axis that has as many values before it, and the same size."""
    after = node.meta["val"].shape
    before = node.all_input_nodes[0].meta["val"].shape
    if not all(map(sizes.can_compute, after)):
        return None
    for source, size in enumerate(before):
        if same_size(size, after[axis]) and same_size(math.prod(before[:source]), math.prod(after[:axis])):
            return {0: source}
    return None
