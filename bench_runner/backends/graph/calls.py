"""Reads and adds the calls of a captured graph."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node, map_arg


def call(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call to the graph, which counts as coming from the same line as `origin`."""
    node = origin.graph.call_function(target, args, kwargs)
    node.meta = origin.meta | {"val": fake_result(node)}
    return node


def fake_result(node: Node) -> Any:
    """What a call gives for the fake tensors of its arguments, which says its shape and type."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    target: Any = node.target
    with enable_python_dispatcher():  # Some kernels take symbolic sizes only in their Python form.
        return target(*args, **kwargs)


def name_of(node: Node) -> str:
    """The name of a node's operator, such as `add`. Empty for a node that calls none."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""


def is_elementwise(node: Node) -> bool:
    """Whether each value of the call's result follows from the same place of its arguments, once they are broadcast."""
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    if name_of(node) == "prelu":  # Its weight lies along the channels, and not along the last axis.
        return False
    is_choice = name_of(node) == "where" and len(node.args) == 3
    return is_choice or name_of(node) == "_to_copy" or torch.Tag.pointwise in node.target.tags


def named_arguments(node: Node) -> dict[str, Any]:
    """All arguments of an operator's call, in order and with their defaults."""
    schema = node.target._schema  # type: ignore[union-attr]
    values = {
        parameter.name: node.kwargs.get(parameter.name, parameter.default_value) for parameter in schema.arguments
    }
    return values | dict(zip(values, node.args, strict=False))


def arguments(node: Node) -> list[Any]:
    return list(named_arguments(node).values())


def correction_of(variance: Node) -> int | float:
    """What a call of `var` or `std` takes from the number of values, before it divides by that."""
    named = named_arguments(variance)
    correction: int | float | None = named.get("unbiased", named.get("correction"))
    if correction is None:
        return 1
    return correction + 0  # `unbiased` is a bool.
