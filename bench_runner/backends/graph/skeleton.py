"""Takes a model's output apart into the values that a graph computes, and the rest."""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from bench_runner.portable.output_form import COMPUTED


def take_apart(output: Any, values: list[Any]) -> bytes:
    """Pickles the output with each value's place in `values` instead of the value. It adds new values."""
    places = {id(value): place for place, value in enumerate(values)}

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, member: Any) -> int | None:
            if not isinstance(member, COMPUTED):
                return None
            if id(member) not in places:
                places[id(member)] = len(values)
                values.append(member)
            return places[id(member)]

    file = io.BytesIO()
    Writer(file).dump(output)
    return file.getvalue()


def skeleton_of(template: bytes) -> tuple[Any, dict[int, Tensor]]:
    """The output with an empty tensor for each value, and those tensors by place.

    Call it after tracing, or the tensors would be fake ones.
    """
    slots: dict[int, Tensor] = {}

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Tensor:
            return slots.setdefault(place, torch.empty(0))

    return Reader(io.BytesIO(template)).load(), slots
