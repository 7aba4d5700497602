"""A call's arguments as tensors alone, which is how tracing, exporting and the runtimes take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.portable.outputs import map_tensors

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


class Logits(Called):
    """Wraps an image model of transformers to take pixels and return logits."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__(inner, CallForm.of_tensors(["pixel_values"]))

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return super().call(*args, **kwargs).logits


def function_of(module: nn.Module, method: str | None) -> Any:
    return attrgetter(method or "forward")(module)
