"""Finds the calls of a graph that the runtimes compute otherwise than PyTorch on some values. They stay in torch."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Node

from bench_runner.backends.graph.calls import name_of
from bench_runner.backends.graph.guards import indices_of

# A runtime keeps another of the values at a repeated index, or only one of them.
_WRITES = ("scatter", "scatter_add", "scatter_reduce", "index_put", "index_add", "index_copy", "index_fill")
_ORDERS_TIES = ("sort", "argsort", "topk", "kthvalue", "median", "mode", "cummax", "cummin")
# OpenVINO computes whole numbers in fp32 or int32, and the runtimes round and wrap them in ways of their own.
_MAY_GROW = ("mul", "pow", "prod", "cumprod", "__lshift__", "bitwise_left_shift", "matmul", "mm")
_ROUNDS = ("div", "floor_divide", "remainder", "fmod", "__rshift__", "bitwise_right_shift")
_WRONG_AT_AN_EDGE = ("atan2", "arctan2", "log_sigmoid", "log_sigmoid_forward")  # at zero, or far below it
_NARROW = (torch.uint8, torch.int8, torch.int16)
_LOOKS_UP = ("embedding", "index", "index_select", "gather")


def differing_calls(calls: Iterable[Node]) -> set[Node]:
    """The calls that must stay in torch. `calls` are in the graph's order."""
    found: set[Node] = set()
    large: set[Node] = set()  # whole numbers that may be too large for a runtime
    for node in calls:
        name = name_of(node)
        whole = _whole_type(node)
        from_floats = name == "_to_copy" and node.all_input_nodes[0].meta["val"].is_floating_point()
        takes_large = name not in _LOOKS_UP and not large.isdisjoint(node.all_input_nodes)
        if whole and (name in _MAY_GROW or from_floats or takes_large) and name not in ("remainder", "fmod", "clamp"):
            large.add(node)
        rounds = name in _ROUNDS and (whole or name != "div" or node.kwargs.get("rounding_mode"))
        writes_by_index = name in _WRITES and next(indices_of(node), None)
        is_listed = name in _ORDERS_TIES or name in _WRONG_AT_AN_EDGE
        if node in large or takes_large or whole in _NARROW or rounds or writes_by_index or is_listed:
            found.add(node)
    return found


def _whole_type(node: Node) -> torch.dtype | None:
    """The node's dtype, if it is one of integers."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return None
    return value.dtype
