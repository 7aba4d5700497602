"""A call's arguments as tensors alone, which is how tracing, exporting and the runtimes take them."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from bench_runner.portable.outputs import map_tensors, members_of

Arguments = tuple[Sequence[Any], dict[str, Any]]  # by position, and by keyword
# The kinds of argument: a tensor, a container that holds tensors, and any other value.
TENSOR = "tensor"
NESTED = "nested"
PLAIN = "plain"


def tensors_within(value: Any) -> list[Tensor]:
    """The tensors anywhere in a nested value, in the order in which `map_tensors` visits them."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, value)
    return tensors


def _describe_argument(keyword: str | None, value: Any) -> tuple[str | None, str, Any]:
    if isinstance(value, Tensor):
        return keyword, TENSOR, None
    kind = NESTED if tensors_within(value) else PLAIN
    return keyword, kind, map_tensors(lambda _: torch.empty(0), value)


@dataclass(frozen=True)
class CallForm:
    """A call without its tensors' values.

    `parts` has, for each argument, its keyword or None, its kind, and whatever it holds apart from those values.
    """

    parts: tuple[tuple[str | None, str, Any], ...]

    @classmethod
    def of(cls, arguments: Arguments) -> "CallForm":
        args, kwargs = arguments
        positional = [_describe_argument(None, value) for value in args]
        by_keyword = [_describe_argument(keyword, value) for keyword, value in kwargs.items()]
        return cls((*positional, *by_keyword))

    @classmethod
    def of_tensors(cls, names: Sequence[str | None]) -> "CallForm":
        return cls(tuple((name, TENSOR, None) for name in names))

    @property
    def is_flat(self) -> bool:
        return all(kind == TENSOR for _, kind, _ in self.parts)

    @property
    def names(self) -> list[str | None]:
        """Each tensor's keyword, or None if the tensor is positional or lies within a nested argument."""
        names: list[str | None] = []
        for keyword, kind, value in self.parts:
            if kind == TENSOR:
                names.append(keyword)
            else:
                names.extend(None for _ in tensors_within(value))
        return names

    def filled(self, tensors: Sequence[Tensor]) -> Arguments:
        """The call's arguments, with these tensors. The last ones may be missing, as a target is outside training."""
        remaining = list(tensors)
        args = []
        kwargs = {}
        for name, kind, value in self.parts:
            if kind == TENSOR and not remaining:
                continue
            if kind == TENSOR:
                value = remaining.pop(0)
            elif kind == NESTED:
                value = map_tensors(lambda _: remaining.pop(0), value)
            if name is None:
                args.append(value)
            else:
                kwargs[name] = value
        return args, kwargs


class Called(nn.Module):
    """Takes the tensors by position, and gives `inner`, or one of its methods, the arguments that they belong in."""

    def __init__(self, inner: nn.Module, form: CallForm, method: str | None = None) -> None:
        super().__init__()
        self.inner = inner
        self.form = form
        self.method = method

    def forward(self, *tensors: Tensor) -> Any:
        args, kwargs = self.form.filled(tensors)
        return self.call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model with the arguments that it takes itself."""
        function = self.inner
        if self.method:
            for name in self.method.split("."):  # torch.compile cannot trace attrgetter.
                function = getattr(function, name)
        return function(*args, **kwargs)


class TensorsOnly(Called):
    """Wraps a model of transformers to return its tensors as a plain dict, which every mode can trace."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return {name: x for name, x in super().call(*args, **kwargs).items() if isinstance(x, Tensor)}


class Logits(nn.Module):
    """Wraps an image model of transformers to take pixels and return logits."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.inner(pixel_values=pixel_values).logits


def function_of(module: nn.Module, method: str | None) -> Any:
    return attrgetter(method or "forward")(module)


class BoundCall:
    """Takes a call as the model's own `forward` does, by its signature and defaults.

    If only the tensors' values and sizes differ from the measured call, they go to `runner`. Any other call goes to
    the original model.
    """

    def __init__(self, runner: Any, form: CallForm, signature: inspect.Signature, implied: dict[str, Any]) -> None:
        """`implied` are keywords that the measurement added, and that a caller need not repeat."""
        self.runner = runner
        self.original = runner.original
        self.form = form
        self._signature = signature
        self._implied = implied
        self._slots = [torch.empty(0, dtype=argument.dtype) for argument in runner.arguments]
        args, kwargs = form.filled(self._slots)
        self._measured = self._by_name(args, kwargs)
        self._is_positional = not kwargs and form.is_flat

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        by_slot: dict[int, Any] = {}
        if self._is_positional and not kwargs and len(args) == len(self._slots):
            differing = [] if _match(self._slots, list(args), by_slot) else ["a tensor's type"]
        else:
            kwargs = self._implied | kwargs
            values = self._by_name(args, kwargs)
            differing = [
                name for name, measured in self._measured.items() if not _match(measured, values[name], by_slot)
            ]
        if differing:
            cause = f"It was built for another {' and '.join(differing)}"
            return self.runner.call_original(cause, args, kwargs)
        return self.runner(*(by_slot[id(slot)] for slot in self._slots))

    def _by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def _match(measured: Any, value: Any, by_slot: dict[int, Any]) -> bool:
    """Whether `value` has the measured form. `by_slot` gets what stands in the place of each measured tensor."""
    if isinstance(measured, Tensor):
        by_slot[id(measured)] = value
        if not isinstance(value, Tensor):
            return value is not None and value is not ...  # The runner says what is wrong with it.
        return value.dtype == measured.dtype or value.is_floating_point() or measured.is_floating_point()
    if isinstance(measured, numpy.ndarray) or isinstance(value, numpy.ndarray | Tensor):
        return isinstance(value, numpy.ndarray) and numpy.array_equal(measured, value)
    measured_members = dict(members_of(measured))
    members = dict(members_of(value))
    if not measured_members:
        return not members and isinstance(value, bool) == isinstance(measured, bool) and bool(value == measured)
    if measured_members.keys() != members.keys():
        return False
    return all(_match(member, members[key], by_slot) for key, member in measured_members.items())
