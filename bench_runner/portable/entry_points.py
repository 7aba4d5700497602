"""Puts into a mode those modules that other code calls, such as the user's step or `generate`."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from bench_runner.portable.arguments import Arguments


def called_from_outside(model: nn.Module, run: Callable[[], Any]) -> dict[nn.Module, Arguments]:
    """Returns the outermost modules with weights that `run` calls, each with its first arguments."""
    calls: dict[nn.Module, Arguments] = {}
    depth = 0

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth
        if not depth:
            calls.setdefault(module, (args, kwargs))
        depth += 1

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(), None) is not None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        run()
    return {
        module: arguments for module, arguments in calls.items() if not any(_holds(other, module) for other in calls)
    }


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return outer is not inner and any(part is inner for part in outer.modules())


class Unchanged(nn.Module):
    """Runs a module's `forward` as it was before `redirect`."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        self.training = inner.training
        self._forward = inner.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def redirect(module: nn.Module, program: Callable[..., Any]) -> None:
    """Sends the module's calls to the program. Its `forward` keeps its signature, which callers may read."""
    module.forward = functools.wraps(module.forward)(lambda *args, **kwargs: program(*args, **kwargs))
