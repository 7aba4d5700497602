"""Calls the user's training step with what its parameters ask for."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from bench_runner.core.errors import nearest
from bench_runner.models.imports.user_code import import_target
from bench_runner.status import Unsupported

Step = Callable[[Any], Any]  # takes a batch
_VARIADIC = ["*"]  # the batch's parameters of a function that takes `*args`


class _Bound(NamedTuple):
    """A function of the user's, with the optimizer and the scaler bound to it if it asks for them."""

    function: Callable[..., Any]
    supplied: list[str]  # the parameters that are bound
    batch_parameters: list[str]  # the required ones that remain


def user_training_step(
    name: str, module: nn.Module, make_optimizer: Callable[[], Any], scaler: torch.amp.GradScaler
) -> Step:
    """The step that `model.step` names. A function that takes no batch sets the step up, and returns it."""
    suppliers: dict[str, Callable[[], Any]] = {"optimizer": cache(make_optimizer), "scaler": lambda: scaler}
    step = _bind(_find_step(name, module), suppliers)
    takes_scaler = "scaler" in step.supplied
    if not step.batch_parameters:
        returned = step.function()
        if not callable(returned):
            raise TypeError(f"{name} takes no batch, so it must return the step. Or write it as step(model, batch).")
        step = _bind(returned, suppliers)
        takes_scaler = takes_scaler or "scaler" in step.supplied
    if scaler.is_enabled() and not takes_scaler:
        raise Unsupported(f"fp16 needs a loss scale. Give {name} a parameter named scaler, and use it as a GradScaler.")
    return partial(_call, step.function, step.batch_parameters)


def _find_step(name: str, module: nn.Module) -> Callable[..., Any]:
    """The method of that name, or the target with the module as its first argument."""
    if ":" in name:
        return partial(import_target(name), module)
    method = getattr(module, name, None)
    if not callable(method):
        similar = [attribute for attribute in dir(module) if "step" in attribute]
        raise AttributeError(f"model.step: {type(module).__name__} has no method {name}. {nearest(name, similar)}")
    return method


def _bind(function: Callable[..., Any], suppliers: Mapping[str, Callable[[], Any]]) -> _Bound:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        raise TypeError("model.step must take the model first, as in step(model, batch).") from None
    supplied = [name for name in parameters if name in suppliers]
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters.values()):
        batch_parameters = _VARIADIC
    else:
        batch_parameters = [
            name
            for name, parameter in parameters.items()
            if name not in suppliers
            and parameter.default is parameter.empty
            and parameter.kind != parameter.VAR_KEYWORD
        ]
    bound = partial(function, **{name: suppliers[name]() for name in supplied})
    return _Bound(bound, supplied, batch_parameters)


def _call(function: Callable[..., Any], names: list[str], batch: Any) -> Any:
    """Passes a batch to the parameters of these names. A single one takes it whole, and several take its parts."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if names == _VARIADIC:
        return function(*parts)
    if isinstance(batch, Mapping) and set(names) <= set(batch):
        return function(**{name: batch[name] for name in names})
    if len(names) == 1:
        return function(**{names[0]: batch})
    if len(names) != len(parts):
        raise TypeError(
            f"model.step takes {', '.join(names)}, and the batch has {len(parts)} parts. "
            "Give all of them in model.example, or the target as model.labels."
        )
    return function(**dict(zip(names, parts, strict=True)))
