"""Wraps functions of torch so that torch.compile and tracebacks do not notice."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_eval_frame = torch._C._dynamo.eval_frame


def uncompiled(function: _Function) -> _Function:
    """Keeps torch.compile from compiling this function's frame. What it calls is compiled as before."""
    _skip(function, with_callees=False)
    return function


def wholly_uncompiled(function: _Function) -> _Function:
    """Keeps torch.compile from compiling this function's frame, and those of all that it calls."""
    _skip(function, with_callees=True)
    return function


def _skip(function: Callable[..., Any], with_callees: bool) -> None:
    # `torch.compiler.disable` would import dynamo, which takes seconds, and it breaks the graph.
    if not hasattr(_eval_frame, "set_code_exec_strategy"):  # before torch 2.7
        vars(_eval_frame)["skip_code"](function.__code__)
        return
    action = _eval_frame._FrameAction
    for_callees = action.SKIP if with_callees else action.DEFAULT
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(action.SKIP, for_callees))


@uncompiled
def is_within_compiled_code() -> bool:
    callback = _eval_frame.set_eval_frame(None)
    _eval_frame.set_eval_frame(callback)
    return callback is not None


def replace(undoing: ExitStack, owner: object, name: str, replacement: object) -> None:
    """Sets an attribute until `undoing` is closed. If others have wrapped the replacement by then, it stays."""
    original = vars(owner).get(name)

    def restore() -> None:
        if vars(owner).get(name) is not replacement:
            return
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    undoing.callback(restore)


@wholly_uncompiled
def hide_frame(error: BaseException) -> None:
    """Drops the frame that has just caught this error from its traceback. A bare `raise` must follow."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module within DDP, DataParallel and torch.compile's wrapper."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    if is_optimized(module):
        return unwrapped(module.get_submodule("_orig_mod"))
    return module


def is_optimized(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"
