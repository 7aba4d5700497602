"""Calls the user's training step with what its parameters ask for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench_runner.core.errors import nearest
from bench_runner.models.imports.user_code import import_target
from bench_runner.models.model import Model
from bench_runner.models.training.lightning_step import LightningStep, is_lightning
from bench_runner.portable.arguments import CallForm
from bench_runner.status import Unsupported

Step = Callable[[Any], Any]  # takes a batch
_VARIADIC = ["*"]  # the batch's parameters of a function that takes `*args`


class _Bound(NamedTuple):
    """A function of the user's, with the optimizer and the scaler bound to it if it asks for them."""

    function: Callable[..., Any]
    supplied: list[str]  # the parameters that are bound
    batch_parameters: list[str]  # the required ones that remain


@dataclass(frozen=True)
class BatchForm:
    """Puts a workload's flat tensors together as the one batch that the user's loader would give."""

    example: CallForm | None
    keys: Sequence[str | None]  # of synthetic inputs, and of their target

    @classmethod
    def of(cls, model: Model, example: CallForm | None) -> "BatchForm":
        target_key = (model.labels and model.labels.name) or "target"
        return cls(example, [*(spec.name for spec in model.inputs), target_key])

    def batch_of(self, tensors: Sequence[Tensor]) -> Any:
        if self.example:
            args, _ = self.example.filled(tensors)
            return args[0]
        if all(self.keys):
            return dict(zip(self.keys, tensors, strict=False))
        if len(tensors) == 1:
            return tensors[0]
        return tuple(tensors)


def find_step(name: str) -> Callable[..., Any] | str:
    """Returns the function that `model.step` names, or the name itself if that is a method's."""
    if ":" not in name:
        return name
    function: Callable[..., Any] = import_target(name)
    if not callable(function):
        raise TypeError(f"model.step must name a function, and {name} is of type {type(function).__name__}.")
    return function


def set_up_step(
    found: Callable[..., Any] | str,
    module: nn.Module,
    device: torch.device,
    make_optimizer: Callable[[], Any],
    scaler: torch.amp.GradScaler,
    convert: Callable[[], None],
) -> Step:
    """Returns what `find_step` found as a function of a batch. `convert` gives the weights their type and layout."""
    if found == "training_step" and is_lightning(module, "training_step"):
        lightning = LightningStep(module, device, scaler)
        module.to(device).train()
        convert()
        lightning.start()
        return lightning
    convert()
    if isinstance(found, str):
        return _plain_step(found, _method_of(module, found), make_optimizer, scaler)
    return _plain_step(getattr(found, "__name__", "model.step"), partial(found, module), make_optimizer, scaler)


def _plain_step(
    name: str, function: Callable[..., Any], make_optimizer: Callable[[], Any], scaler: torch.amp.GradScaler
) -> Step:
    """Binds the function's parameters. One that takes no batch sets the step up, and returns it."""
    suppliers: dict[str, Callable[[], Any]] = {"optimizer": cache(make_optimizer), "scaler": lambda: scaler}
    step = _bind(function, suppliers)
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


def _method_of(module: nn.Module, name: str) -> Callable[..., Any]:
    method = getattr(module, name, None)
    if not callable(method):
        similar = [attribute for attribute in dir(module) if "step" in attribute]
        raise AttributeError(
            f"model.step: {type(module).__name__} has no method {name}. {nearest(name, similar)} "
            f"For a function, write file.py:{name}."
        )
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
