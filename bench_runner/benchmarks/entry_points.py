"""Puts into a mode those modules that other code calls, such as the user's step or `generate`."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from bench_runner.portable.arguments import Arguments


def called_from_outside(model: nn.Module, run: Callable[[], Any]) -> dict[nn.Module, Arguments]:
    """The outermost modules with weights that `run` calls, each with its first arguments."""
    found: dict[nn.Module, Arguments] = {}
    depth = 0

    def enter(module: nn.Module, given: Any, named: Any) -> None:
        nonlocal depth
        if not depth:
            found.setdefault(module, (given, named))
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
    return {module: own for module, own in found.items() if not any(_holds(other, module) for other in found)}


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return outer is not inner and any(one is inner for one in outer.modules())


class Unchanged(nn.Module):
    """Runs a module's `forward` as it was before `redirect`."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.training, self._forward = inner, inner.training, inner.forward

    def forward(self, *given: Any, **named: Any) -> Any:
        return self._forward(*given, **named)


def redirect(module: nn.Module, program: Callable[..., Any]) -> None:
    """Callers may read the signature of its `forward`."""
    module.forward = functools.wraps(module.forward)(lambda *given, **named: program(*given, **named))
