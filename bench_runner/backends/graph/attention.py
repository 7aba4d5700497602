"""Rewrites attention with a mask, so that a runtime gives PyTorch's results and does little for the mask."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from bench_runner.backends.graph.calls import arguments, call, is_elementwise, name_of, named_arguments
from bench_runner.backends.graph.positions import RESHAPES, counted_length

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_AND = ("__and__", "bitwise_and", "logical_and")


def shrink_masks(graph: Graph) -> None:
    """Leaves each mask's repeated axes at size 1, for attention to broadcast. A mask that hides nothing goes."""
    compact = cache(lambda mask: _compact(mask, compact))
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        mask = named_arguments(node)["attn_mask"]
        if mask is None:
            continue
        with graph.inserting_before(node):
            smaller = None if _is_all_true(mask) else compact(mask)
        if smaller is None or smaller.meta["val"].dim() == mask.meta["val"].dim():
            _set_mask(node, smaller)


def _compact(mask: Node, compact: Callable[[Node], Node]) -> Node:
    """A node whose value, once broadcast, is the mask's. `compact` does the same for the nodes before it."""
    name = name_of(mask)
    if name == "expand" and mask.all_input_nodes[0].meta["val"].dim() > 0:
        return compact(mask.all_input_nodes[0])
    if name in _AND and mask.meta["val"].dtype == torch.bool and len(mask.all_input_nodes) == 2:
        hiding = [source for source in mask.all_input_nodes if not _is_all_true(source)]
        if len(hiding) == 1 and hiding[0].meta["val"].dtype == torch.bool and hiding[0].meta["val"].dim() > 0:
            return compact(hiding[0])
    if is_elementwise(mask):
        args = map_arg(mask.args, compact)
        if args != mask.args and not mask.kwargs.get("memory_format"):
            return call(mask, mask.target, *args, **mask.kwargs)
    return mask


def _is_all_true(mask: Node) -> bool:
    value = mask.meta.get("val")
    if not isinstance(value, Tensor) or value.dtype != torch.bool:
        return False
    name = name_of(mask)
    if name in ("ones", "new_ones", "ones_like"):
        return True
    if mask.target is aten.ge.Scalar:
        index, least = arguments(mask)
        return type(least) is int and least <= 0 and counted_length(index) is not None
    if name in _AND:
        return all(isinstance(source, Node) and _is_all_true(source) for source in mask.args)
    return name in (*RESHAPES, "expand", "slice") and _is_all_true(mask.all_input_nodes[0])


def _set_mask(attention: Node, mask: Node | None) -> None:
    if len(attention.args) > 3:
        attention.update_arg(3, mask)
    else:
        attention.update_kwarg("attn_mask", mask)


def zero_where_nothing_is_seen(graph: Graph) -> None:
    """A query whose keys are all masked gives zeros in PyTorch, and the mean of the values or NaN in a runtime.

    Layers that share a mask share what is computed from it.
    """
    additive = cache(_additive)
    sees_a_key = cache(_sees_a_key)
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        mask = named_arguments(node)["attn_mask"]
        if mask is None or _is_finite(mask):
            continue
        dtype = node.meta["val"].dtype
        with graph.inserting_before(node):
            # A product is much quicker than `where`, but needs finite scores, and fp16's could overflow.
            if mask.meta["val"].dtype == torch.bool and dtype != torch.float16:
                _set_mask(node, additive(mask, dtype))
                zeroed = call(node, aten.mul.Tensor, graph.node_copy(node), sees_a_key(mask, dtype))
            else:
                zeroed = call(node, aten.where.ScalarOther, sees_a_key(mask, torch.bool), graph.node_copy(node), 0.0)
        node.replace_all_uses_with(zeroed)


def _additive(mask: Node, dtype: torch.dtype) -> Node:
    is_hidden = call(mask, aten._to_copy.default, call(mask, aten.logical_not.default, mask), dtype=dtype)
    return call(mask, aten.mul.Tensor, is_hidden, torch.finfo(torch.bfloat16).min / 2)


def _sees_a_key(mask: Node, dtype: torch.dtype) -> Node:
    is_allowed = mask
    if mask.meta["val"].dtype != torch.bool:
        is_allowed = call(mask, aten.gt.Scalar, mask, -math.inf)
    sees = call(mask, aten.any.dim, is_allowed, -1, True)
    if dtype == torch.bool:
        return sees
    return call(mask, aten._to_copy.default, sees, dtype=dtype)


def _is_finite(mask: object) -> bool:
    """Whether it is a number, or an additive mask that the graph plainly makes of finite numbers."""
    if not isinstance(mask, Node):
        return isinstance(mask, int | float) and math.isfinite(mask)
    if mask.meta["val"].dtype != torch.float32:
        return False
    name = name_of(mask)
    if name == "where":
        return all(map(_is_finite, mask.args[1:]))
    if name == "scalar_tensor":
        return _is_finite(mask.args[0])
    return name in (*RESHAPES, "expand", "slice") and _is_finite(mask.args[0])
