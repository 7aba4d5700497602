"""Calls the user's training step with what its parameters ask for."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from bench_runner.core.errors import nearest
from bench_runner.models.user_code import import_target
from bench_runner.status import Unsupported

Step = Callable[[Any], Any]  # of a batch


def users_step(named: str, module: nn.Module, make_optimizer: Callable[[], Any], scaler: torch.amp.GradScaler) -> Step:
    """A function that takes no batch sets the step up, and returns it."""
    if ":" in named:
        function: Callable[..., Any] = partial(import_target(named), module)
    elif not callable(function := getattr(module, named, None)):  # type: ignore[assignment]
        own = [name for name in dir(module) if "step" in name]
        raise AttributeError(f"model.step: {type(module).__name__} has no method {named}. {nearest(named, own)}")
    supplies: dict[str, Callable[[], Any]] = {"optimizer": cache(make_optimizer), "scaler": lambda: scaler}
    function, wanted, names = _supplied(function, supplies)
    if not names:
        if not callable(function := function()):
            raise TypeError(f"{named} takes no batch, so it must return the step. Or write it as step(model, batch).")
        function, more, names = _supplied(function, supplies)
        wanted += more
    if scaler.is_enabled() and "scaler" not in wanted:
        raise Unsupported(
            f"fp16 needs a loss scale. Give {named} a parameter named scaler, and use it as a GradScaler."
        )
    return partial(_call, function, names)


def _supplied(
    function: Callable[..., Any], supplies: Mapping[str, Callable[[], Any]]
) -> tuple[Callable[..., Any], list[str], list[str]]:
    """With the names of what it was given, and of its other parameters."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        raise TypeError("model.step must take the model first, as in step(model, batch).") from None
    wanted = [name for name in parameters if name in supplies]
    others = [
        name
        for name, one in parameters.items()
        if name not in supplies and one.default is one.empty and one.kind != one.VAR_KEYWORD
    ]
    if any(one.kind == one.VAR_POSITIONAL for one in parameters.values()):
        others = ["*"]
    return partial(function, **{name: supplies[name]() for name in wanted}), wanted, others


def _call(function: Callable[..., Any], names: list[str], batch: Any) -> Any:
    """One parameter takes the batch whole, and several take its parts."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if names == ["*"]:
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
