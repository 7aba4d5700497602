"""Runs a module's own Python code, with programs in the place of some of its submodules."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any, Self

import numpy
import torch
from torch import Tensor, nn

from bench_runner.portable.outputs import members_of
from bench_runner.portable.precision import placed
from bench_runner.portable.script_report import warn
from bench_runner.portable.shapes import ShapeRange

Forward = Callable[..., Any]
Form = tuple[Hashable, bool]  # of a call's arguments, and whether autocast is on
_PLAIN = (NoneType, bool, int, float, str, Enum, numpy.generic, EllipsisType, torch.dtype, torch.device)
_DEEPEST = 8


class Opaque(Exception):
    """A value may hold more than its form and its tensors show, as a function or an array does."""


def form_of(value: Any, tensors: list[Tensor], depth: int = 0) -> Hashable:
    """Returns all of a value but its tensors' sizes and contents. It appends the tensors that the list lacks."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise Opaque
        place = next((place for place, known in enumerate(tensors) if known is value), len(tensors))
        if place == len(tensors):
            tensors.append(value)
        return place, str(value.dtype), value.device.type, value.dim()
    if isinstance(value, _PLAIN):
        return repr(value)
    constructor: object = type(value).__new__
    is_record = constructor is object.__new__ and hasattr(value, "__dict__") and not callable(value)
    if depth >= _DEEPEST or not (is_record or isinstance(value, dict | list | tuple | SimpleNamespace)):
        raise Opaque
    members = tuple((repr(key), form_of(member, tensors, depth + 1)) for key, member in members_of(value))
    return type(value).__name__, members


def form_of_call(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor]) -> Form:
    """Returns the form of a call's arguments, with the switches that its caller may have changed."""
    form = form_of((args, kwargs), tensors)
    if not tensors or torch.is_grad_enabled():
        raise Opaque
    return form, torch.is_autocast_enabled(tensors[0].device.type)


@dataclass(frozen=True)
class Template:
    """A value with an empty slot in the place of each tensor."""

    skeleton: Any
    slots: Sequence[Tensor]

    @classmethod
    def of(cls, value: Any, tensors: Sequence[Tensor]) -> Self:
        slots = [torch.empty(0) for _ in tensors]
        return cls(cls(value, tensors).filled(slots), slots)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        by_slot = dict(zip(map(id, self.slots), tensors, strict=True))
        if isinstance(self.skeleton, Tensor):
            return by_slot[id(self.skeleton)]
        return copy.deepcopy(self.skeleton, by_slot)


@dataclass(frozen=True)
class PartCall:
    """The calls of a submodule that one program takes. The program maps their tensors to the new ones of the output."""

    path: str
    form: Form
    shapes: ShapeRange
    output: Template  # of the call's tensors, and then the new ones
    axis_orders: Sequence[Sequence[int]]  # of each new tensor in memory, on which the caller's `view` may rely
    channels_last: bool

    def run(self, program: Forward, tensors: Sequence[Tensor]) -> Any:
        inputs = [placed(x, x.dtype, self.channels_last) for x in tensors]
        device_type = inputs[0].device.type
        if torch.is_autocast_enabled(device_type):  # The program has its casts in it.
            with torch.autocast(device_type, enabled=False):
                results = program(*inputs)
        else:
            results = program(*inputs)
        return self.output.filled([*tensors, *map(_in_order, results, self.axis_orders)])


def _in_order(x: Tensor, axis_order: Sequence[int]) -> Tensor:
    if x.permute(tuple(axis_order)).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, tuple(axis_order), dtype=x.dtype, device=x.device).copy_(x)


def derived_weights(layer: nn.Module) -> list[str]:
    """Returns the attributes that a hook of torch computes anew in each call, as `weight_norm` does."""
    hooks = [hook for hook in layer._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.utils")]
    return [vars(hook).get("name") or vars(hook)["_tensor_name"] for hook in hooks]


class _FastPart:
    """A submodule's `forward`. A call that no program was built for goes to the submodule's own."""

    def __init__(self, part: nn.Module, programs: Sequence[tuple[PartCall, Forward]]) -> None:
        self._programs = programs
        self._own_forward = part.forward
        self._has_warned = False
        self._attributes = [
            (namespace, name, value)
            for layer in part.modules()
            for namespace in (vars(layer), layer._parameters, layer._buffers)
            for name, value in namespace.items()
            if isinstance(value, (Tensor, *_PLAIN)) and name not in derived_weights(layer)
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        try:
            form = form_of_call(args, kwargs, tensors)
        except Opaque:
            form = None
        shapes = [x.shape for x in tensors]
        reason = "It was built for other arguments or sizes"
        for call, program in self._programs:
            if call.form != form or not call.shapes.covers(shapes):
                continue
            if self._has_changed():
                reason = "Its attributes have changed"
                break
            try:
                return call.run(program, tensors)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # One of the program's guards. A part has no effects, so it can run again.
                reason = str(error).strip().partition("\n")[0].rstrip(".")
        self._warn_once(reason)
        return self._own_forward(*args, **kwargs)

    def _has_changed(self) -> bool:
        for namespace, name, value in self._attributes:
            now = namespace.get(name)
            if now is not value and (isinstance(value, Tensor) or type(now) is not type(value) or now != value):
                return True
        return False

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            path = self._programs[0][0].path
            warn(f"A call of {path} runs in eager PyTorch, with no speed-up. {reason}.", stacklevel=2)


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Gives each module another `forward`, and on exit the one that it had."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in earlier.items():
            if original is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = original


class InParts:
    """A module's forward pass with fast parts. Between two calls, the module is as it was given."""

    def __init__(self, module: nn.Module, programs: Sequence[tuple[PartCall, Forward]]) -> None:
        self._module = module
        by_part: dict[nn.Module, list[tuple[PartCall, Forward]]] = {}
        for call, program in programs:
            by_part.setdefault(module.get_submodule(call.path), []).append((call, program))
        self._forwards = {part: _FastPart(part, of_part) for part, of_part in by_part.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with forwards_replaced(self._forwards):
            return self._module(*args, **kwargs)
