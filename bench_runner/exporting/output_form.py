"""Takes a model's output apart into what a graph computes, and puts it together again."""

import io
import linecache
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench_runner.status import BAKED_BRANCH, Unsupported

COMPUTED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Assumption:
    """A tensor's value that the model's Python code read, and that the graph therefore holds for one answer only."""

    line: str
    answer: Any

    @property
    def is_assertion(self) -> bool:
        file, _, number = self.line.rpartition(":")
        return number.isdecimal() and linecache.getline(file, int(number)).lstrip().startswith("assert")

    def check(self, value: Tensor) -> None:
        if value.tolist() == self.answer:
            return
        if self.is_assertion:
            raise AssertionError(f"The assertion at {self.line} fails.")
        raise Unsupported(
            f"{BAKED_BRANCH} at {self.line}. Its export holds the branch for {self.answer}, "
            f"and another input gave {value.tolist()}. Write it with torch.where or torch.cond."
        )


@dataclass(frozen=True)
class OutputForm:
    """A graph returns the output's values, and then one for each assumption."""

    template: bytes  # the pickled output, with each value's place instead of the value
    is_one_tensor: bool
    assumptions: tuple[Assumption, ...]
    is_returned_whole: bool  # The program returns just what the model does.

    def rebuild(self, values: Sequence[Any]) -> Any:
        for assumption, value in zip(reversed(self.assumptions), reversed(values), strict=False):
            assumption.check(value)
        return self._fill(values)

    def rebuild_from(self, returned: Any) -> Any:
        """From what the program returns when it is called as a module."""
        return self.rebuild([one for one in tree_leaves(returned) if isinstance(one, COMPUTED)])

    @cached_property
    def _fill(self) -> Callable[[Sequence[Any]], Any]:
        def unpickle(values: Sequence[Any]) -> Any:
            reader = _Reader(io.BytesIO(self.template))
            reader.values = values
            return reader.load()

        return (lambda values: values[0]) if self.is_one_tensor else unpickle


class _Reader(pickle.Unpickler):
    values: Sequence[Any]

    def persistent_load(self, place: int) -> Any:
        return self.values[place]


def take_apart(output: Any, values: list[Any]) -> bytes:
    """Returns its template. Values that are not in the list yet are added."""
    places = {id(value): place for place, value in enumerate(values)}

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, one: Any) -> int | None:
            if isinstance(one, COMPUTED) and places.setdefault(id(one), len(values)) == len(values):
                values.append(one)
            return places[id(one)] if isinstance(one, COMPUTED) else None

    Writer(file := io.BytesIO()).dump(output)
    return file.getvalue()
