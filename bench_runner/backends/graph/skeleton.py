"""Takes a model's output apart into the values that a graph computes, and the rest."""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from bench_runner.portable.output_form import COMPUTED


def take_apart(output: Any, values: list[Any]) -> bytes:
    """Pickles it with each value's place instead of the value. Values that are not in the list yet are added."""
    places = {id(value): place for place, value in enumerate(values)}

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, one: Any) -> int | None:
            if isinstance(one, COMPUTED) and places.setdefault(id(one), len(values)) == len(values):
                values.append(one)
            return places[id(one)] if isinstance(one, COMPUTED) else None

    Writer(file := io.BytesIO()).dump(output)
    return file.getvalue()


def skeleton_of(template: bytes) -> tuple[Any, dict[int, Tensor]]:
    """The output with an empty tensor for each value, and those by place. Not while tracing, or they would be fake."""
    slots: dict[int, Tensor] = {}

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Tensor:
            return slots.setdefault(place, torch.empty(0))

    return Reader(io.BytesIO(template)).load(), slots
