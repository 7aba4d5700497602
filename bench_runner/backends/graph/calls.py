"""Reads and adds the calls of a captured graph."""

from typing import Any

import torch
from torch.fx import Node, map_arg


def call(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = origin.graph.call_function(target, args, kwargs)
    node.meta = origin.meta | {"val": target(*map_arg(args, lambda one: one.meta["val"]), **kwargs)}
    return node


def name_of(node: Node) -> str:
    """Its operator's, such as `add`. Empty for any other node."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""


def arguments(node: Node) -> list[Any]:
    """All of them by position, with their defaults."""
    given, schema = dict(enumerate(node.args)), node.target._schema  # type: ignore[union-attr]
    return [given.get(at, node.kwargs.get(one.name, one.default_value)) for at, one in enumerate(schema.arguments)]
