"""A call's arguments as tensors alone, which is how tracing, exporting and the runtimes take them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .outputs import map_tensors

Arguments = tuple[Sequence[Any], dict[str, Any]]  # by position, and by keyword
_TENSOR, _NESTED, _PLAIN = "tensor", "nested", "plain"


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
                return name, _TENSOR, None
            return name, _NESTED if tensors_within(value) else _PLAIN, map_tensors(lambda _: torch.empty(0), value)

        return cls((*(part(None, value) for value in arguments[0]), *map(part, arguments[1], arguments[1].values())))

    @classmethod
    def of_tensors(cls, names: Sequence[str | None]) -> "CallForm":
        return cls(tuple((name, _TENSOR, None) for name in names))

    @property
    def is_flat(self) -> bool:
        return all(kind == _TENSOR for _, kind, _ in self.parts)

    @property
    def names(self) -> list[str | None]:
        """For each tensor, the keyword that passes just it."""
        counts = ((name, kind, len(tensors_within(value))) for name, kind, value in self.parts)
        return [own for name, kind, count in counts for own in ([name] if kind == _TENSOR else [None] * count)]

    def filled(self, tensors: Sequence[Tensor]) -> Arguments:
        """The last tensors may be missing, as a target is outside training."""
        remaining, given, named = list(tensors), [], {}
        for name, kind, value in self.parts:
            if kind == _TENSOR and not remaining:
                continue
            if kind == _TENSOR:
                value = remaining.pop(0)
            elif kind == _NESTED:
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
        function = self.inner
        for name in self.method.split(".") if self.method else ():
            function = getattr(function, name)
        return function(*given, **named)


def function_of(module: nn.Module, method: str | None) -> Any:
    return attrgetter(method or "forward")(module)


class AsMeasured:
    """Lets an export take nested arguments and plain values, as long as only its tensors' values change."""

    def __init__(self, runner: Any, form: CallForm, positional: Sequence[str]) -> None:
        """`positional` names the arguments that the example gave by position."""
        self.runner, self.original, self.form = runner, runner.original, form
        self._names = [*positional, *(name for name, _, _ in form.parts if name)]

    def __call__(self, *given: Any, **named: Any) -> Any:
        values = dict(zip(self._names, given, strict=False)) | named
        if len(given) + len(named) != len(values) or not values.keys() <= set(self._names):
            raise TypeError(f"The export takes {', '.join(self._names)}, as it was measured with.")
        return self.runner(*(x for pair in zip(self._names, self.form.parts, strict=True) for x in _own(values, *pair)))


def _own(values: dict[str, Any], name: str, part: tuple[str | None, str, Any]) -> Iterator[Tensor]:
    _, kind, measured = part
    if name not in values and kind != _PLAIN:
        raise TypeError(f"The export needs the argument {name}.")
    value = values.get(name, measured)
    if kind == _TENSOR:
        yield value
        return
    if isinstance(value, dict) and isinstance(measured, dict) and value.keys() == measured.keys():
        value = {key: value[key] for key in measured}
    if repr(map_tensors(lambda _: torch.empty(0), value)) != repr(measured):
        raise ValueError(f"The export was built for {name}={measured!r}, in which only the tensors may change.")
    yield from tensors_within(value)
