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
TENSOR, NESTED, PLAIN = "tensor", "nested", "plain"


def tensors_within(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def keep(x: Tensor) -> Tensor:
        found.append(x)
        return x

    map_tensors(keep, value)
    return found


@dataclass(frozen=True)
class CallForm:
    """For each argument its keyword or None, its kind, and what it holds apart from its tensors' values."""

    parts: tuple[tuple[str | None, str, Any], ...]

    @classmethod
    def of(cls, arguments: Arguments) -> "CallForm":
        def part(name: str | None, value: Any) -> tuple[str | None, str, Any]:
            if isinstance(value, Tensor):
                return name, TENSOR, None
            return name, NESTED if tensors_within(value) else PLAIN, map_tensors(lambda _: torch.empty(0), value)

        return cls((*(part(None, value) for value in arguments[0]), *map(part, arguments[1], arguments[1].values())))

    @classmethod
    def of_tensors(cls, names: Sequence[str | None]) -> "CallForm":
        return cls(tuple((name, TENSOR, None) for name in names))

    @property
    def is_flat(self) -> bool:
        return all(kind == TENSOR for _, kind, _ in self.parts)

    @property
    def names(self) -> list[str | None]:
        """For each tensor, the keyword that passes just it."""
        counts = ((name, kind, len(tensors_within(value))) for name, kind, value in self.parts)
        return [own for name, kind, count in counts for own in ([name] if kind == TENSOR else [None] * count)]

    def filled(self, tensors: Sequence[Tensor]) -> Arguments:
        """The last tensors may be missing, as a target is outside training."""
        remaining, given, named = list(tensors), [], {}
        for name, kind, value in self.parts:
            if kind == TENSOR and not remaining:
                continue
            if kind == TENSOR:
                value = remaining.pop(0)
            elif kind == NESTED:
                value = map_tensors(lambda _: remaining.pop(0), value)
            if name is None:
                given.append(value)
            else:
                named[name] = value
        return given, named


class Called(nn.Module):
    """Takes the tensors by position, and gives `inner`, or one of its methods, the arguments that they belong in."""

    def __init__(self, inner: nn.Module, form: CallForm, method: str | None = None) -> None:
        super().__init__()
        self.inner, self.form, self.method = inner, form, method

    def forward(self, *tensors: Tensor) -> Any:
        given, named = self.form.filled(tensors)
        return self.call(*given, **named)

    def call(self, *given: Any, **named: Any) -> Any:
        """With the model's own arguments."""
        function = self.inner
        for name in self.method.split(".") if self.method else ():
            function = getattr(function, name)
        return function(*given, **named)


class TensorsOnly(Called):
    """For a model of transformers. It returns a plain dict, which every mode can."""

    def call(self, *given: Any, **named: Any) -> Any:
        return {name: x for name, x in super().call(*given, **named).items() if isinstance(x, Tensor)}


class Logits(nn.Module):
    """For an image model of transformers."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.inner(pixel_values=pixel_values).logits


def function_of(module: nn.Module, method: str | None) -> Any:
    return attrgetter(method or "forward")(module)


class Bound:
    """Takes a call as the model's own `forward` does, by its signature and defaults.

    If only the tensors' values and sizes differ from the measured call, they go to `runner`. Any other call goes to
    the original model.
    """

    def __init__(self, runner: Any, form: CallForm, signature: inspect.Signature, implied: dict[str, Any]) -> None:
        """`implied` are keywords that the measurement added, and that a caller need not repeat."""
        self.runner, self.original, self.form = runner, runner.original, form
        self._signature, self._implied = signature, implied
        self._slots = [torch.empty(0, dtype=one.dtype) for one in runner.arguments]
        given, named = form.filled(self._slots)
        self._measured = self._by_name(given, named)
        self._is_positional = not named and form.is_flat

    def __call__(self, *given: Any, **named: Any) -> Any:
        found: dict[int, Any] = {}
        if self._is_positional and not named and len(given) == len(self._slots):
            differing = [] if _match(self._slots, list(given), found) else ["a tensor's type"]
        else:
            values = self._by_name(given, named := self._implied | named)
            differing = [name for name, measured in self._measured.items() if not _match(measured, values[name], found)]
        if differing:
            return self.runner.call_original(f"It was built for another {' and '.join(differing)}", given, named)
        return self.runner(*(found[id(slot)] for slot in self._slots))

    def _by_name(self, given: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*given, **named)
        bound.apply_defaults()
        return bound.arguments


def _match(measured: Any, value: Any, found: dict[int, Any]) -> bool:
    """Whether the two have one form. `found` gets what stands in the place of each of the measured tensors."""
    if isinstance(measured, Tensor):
        found[id(measured)] = value
        if not isinstance(value, Tensor):
            return value is not None and value is not ...  # The runner says what is wrong with it.
        return value.dtype == measured.dtype or value.is_floating_point() or measured.is_floating_point()
    if isinstance(measured, numpy.ndarray) or isinstance(value, numpy.ndarray | Tensor):
        return isinstance(value, numpy.ndarray) and numpy.array_equal(measured, value)
    parts, own = dict(members_of(measured)), dict(members_of(value))
    if not parts:
        return not own and isinstance(value, bool) == isinstance(measured, bool) and bool(value == measured)
    return parts.keys() == own.keys() and all(_match(part, own[key], found) for key, part in parts.items())
