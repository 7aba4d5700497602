"""Finds the model behind a function that torch.compile was given, whose calls of modules cannot be seen."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

_STAND_INS: dict[str, nn.Module] = {}


class CompiledFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def subject(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module | Optimizer:
        """Returns the largest module that the function refers to, or else its optimizer, or else an empty module."""
        values = [*args, *kwargs.values(), *_referred_to(self._function)]
        modules = [value for value in values if isinstance(value, nn.Module)]
        if len(modules) > 1:
            return max(modules, key=_size_of)
        if modules:
            return modules[0]
        optimizers = [value for value in values if isinstance(value, Optimizer)]
        if optimizers:
            return optimizers[0]
        return _stand_in(self.name)

    def updates_weights(self) -> bool:
        """An optimizer's step within the function is compiled with it, so no hook sees it."""
        return any(isinstance(value, Optimizer) for value in _referred_to(self._function))


def _referred_to(function: Callable[..., Any]) -> Iterator[object]:
    if isinstance(function, functools.partial):
        yield from (function.func, *function.args, *function.keywords.values())
        function = function.func
    yield getattr(function, "__self__", None)
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return
    for name in function.__code__.co_names:
        yield function.__globals__.get(name)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            yield cell.cell_contents


def _size_of(module: nn.Module) -> tuple[int, int]:
    """Counting all parameters in each call would take too long."""
    return len(vars(module)["_modules"]), len(vars(module)["_parameters"])


def _stand_in(name: str) -> nn.Module:
    if name not in _STAND_INS:
        _STAND_INS[name] = type(name, (nn.Module,), {})()
    return _STAND_INS[name]
