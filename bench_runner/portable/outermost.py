"""Intercepts the calls that a program makes to its outermost modules."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(slots=True)
class ModuleCall:
    """A call of a module from outside any other module."""

    module: nn.Module
    method: str  # `forward` also for `module(x)`, and else such as `generate`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    proceed: Callable[[], Any]  # makes the call, and returns its result


def intercept(handle: Callable[[ModuleCall], Any]) -> Callable[[], None]:
    """Has `handle` make each outermost call, in every thread. Returns the function that undoes this.

    Calls that `handle` itself makes count as inner ones.
    """
    original = nn.Module._call_impl
    state = threading.local()

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(state, "is_inside", False):
            return original(module, *args, **kwargs)
        state.is_inside = True
        try:
            return handle(ModuleCall(module, "forward", args, kwargs, lambda: original(module, *args, **kwargs)))
        finally:
            state.is_inside = False

    nn.Module._call_impl = call
    return lambda: setattr(nn.Module, "_call_impl", original)
