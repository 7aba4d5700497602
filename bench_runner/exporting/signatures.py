"""How an export is called: its arguments, with the names that the model's own forward gives them."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from inspect import Parameter
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.workload import Inputs
from bench_runner.models.model import Model
from bench_runner.portable.arguments import PLAIN, TENSOR, Called, CallForm, function_of
from bench_runner.portable.binding import Binding
from bench_runner.portable.calling import Argument
from bench_runner.portable.shapes import ShapeRange
from bench_runner.verify.checks.awkward_inputs import is_signal

_RANGE_MARGIN = 0.1  # of the calibrated range, on each side


def arguments_of(model: Model, module: nn.Module, example: Inputs, ranges: Sequence[ShapeRange]) -> list[Argument]:
    """Returns a description of each of the example's tensors. `ranges` are the shapes of all that the program takes."""
    is_flat = not model.sampler or model.sampler.form.is_flat
    names = _parameter_names(module) if is_flat else iter(())
    arguments = []
    for index, x in enumerate(example):
        spec = model.inputs[index] if index < len(model.inputs) else None  # The last may be a loss's target.
        name = (spec and spec.name) or next(names, f"input_{index + 1}")
        axes: Sequence[str | int] = spec.shape if spec else ["batch", *x.shape[1:]]
        axes = [_axis(axis, {shapes.axes[index][place] for shapes in ranges}) for place, axis in enumerate(axes)]
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        arguments.append(Argument(name, axes, list(x.shape), dtype))
    return arguments


def _axis(declared: int | str, in_ranges: set[int | str]) -> int | str:
    """Returns the size of an axis, or a word if it varies."""
    if isinstance(declared, str):
        return declared
    if len(in_ranges) > 1 or any(isinstance(axis, str) for axis in in_ranges):
        return "size"
    return declared


def with_ranges(arguments: list[Argument], batches: list[Inputs]) -> list[Argument]:
    """Returns the arguments, each signal with the range of values that int8 was calibrated on."""

    def with_range(argument: Argument, seen: Sequence[Tensor]) -> Argument:
        if not is_signal(seen[0]):
            return argument
        low = min(float(x.min()) for x in seen)
        high = max(float(x.max()) for x in seen)
        margin = _RANGE_MARGIN * (high - low)
        return replace(argument, calibrated=(_rounded(min(0, low - margin)), _rounded(max(0, high + margin))))

    return list(map(with_range, arguments, zip(*batches, strict=True)))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def binding_of(module: nn.Module, tensor_count: int, has_users_example: bool) -> Binding:
    """Returns how the user's arguments become the program's tensors. Plain values that we chose may be left out."""
    form = module.form if isinstance(module, Called) else CallForm.of_tensors([None] * tensor_count)
    implied = {}
    if not has_users_example:
        implied = {name: value for name, kind, value in form.parts if name and kind == PLAIN}
    return Binding(form, _signature_of(module), implied)


def call_as_code(form: CallForm, arguments: Sequence[Argument], implied: Collection[str]) -> str:
    """Returns the measured call's arguments as code, for the export's page."""
    pairs: list[tuple[str | None, str]] = []  # each keyword, with its value
    if all(kind == TENSOR or name in implied for name, kind, _ in form.parts):
        pairs = [(name, argument.name) for name, argument in zip(form.names, arguments, strict=False)]
    else:
        for number, (name, kind, value) in enumerate(form.parts, 1):
            if name in implied:
                continue
            if kind == PLAIN:
                pairs.append((name, repr(value)))
            else:
                pairs.append((name, name or f"argument_{number}"))
    return ", ".join(f"{name}={value}" if name else value for name, value in pairs)


def _signature_of(module: nn.Module) -> inspect.Signature:
    """Returns the model's signature with no annotations, and with `...` for a default that is no plain value."""
    function = function_of(module.inner, module.method) if isinstance(module, Called) else module.forward
    schema = getattr(function, "schema", None)  # TorchScript's
    if schema:
        parameters = [_scripted_parameter(argument) for argument in schema.arguments[1:]]
    else:
        parameters = list(inspect.signature(function).parameters.values())
    return inspect.Signature([_without_objects(parameter) for parameter in parameters])


def _scripted_parameter(argument: Any) -> Parameter:
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def _without_objects(parameter: Parameter) -> Parameter:
    default = parameter.default
    is_plain = default is Parameter.empty or isinstance(default, bool | int | float | str | tuple | None)
    return parameter.replace(annotation=Parameter.empty, default=default if is_plain else ...)


def _parameter_names(module: nn.Module) -> Iterator[str]:
    """Yields the names of the parameters that can be given by position, and then numbered ones."""
    for parameter in _signature_of(module).parameters.values():
        if parameter.kind == Parameter.POSITIONAL_OR_KEYWORD:
            yield parameter.name
    yield from (f"input_{number}" for number in count(1))
