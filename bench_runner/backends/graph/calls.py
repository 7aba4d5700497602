"""Reads and adds the calls of a captured graph."""

from typing import Any

import torch
from torch.fx import Node, map_arg


def call(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call to the graph, which counts as coming from the same line as `origin`."""
    node = origin.graph.call_function(target, args, kwargs)
    node.meta = origin.meta | {"val": target(*map_arg(args, lambda source: source.meta["val"]), **kwargs)}
    return node


def name_of(node: Node) -> str:
    """The name of a node's operator, such as `add`. Empty for a node that calls none."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""


def named_arguments(node: Node) -> dict[str, Any]:
    """All arguments of an operator's call, in order and with their defaults."""
    schema = node.target._schema  # type: ignore[union-attr]
    values = {
        parameter.name: node.kwargs.get(parameter.name, parameter.default_value) for parameter in schema.arguments
    }
    return values | dict(zip(values, node.args, strict=False))


def arguments(node: Node) -> list[Any]:
    return list(named_arguments(node).values())
