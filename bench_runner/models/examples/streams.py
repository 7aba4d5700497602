"""Tells a series of calls from a single one, and reads a series that may have no end."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bench_runner.core.limits import MAX_READ_BYTES, MAX_READ_CALLS
from bench_runner.models.state import random_state_kept, uncounted_copy
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import map_tensors

_LIST_PARAMETERS = ("images", "batched_inputs")  # of torchvision's and detectron2's detectors


def is_stream(value: Any) -> bool:
    """Whether a value gives calls one by one, as a generator or a loader does."""
    return isinstance(value, Iterator | DataLoader | IterableDataset)


def may_be_calls(value: Any) -> bool:
    """Whether a value is a list of like things, each of which could be a call."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    if all(isinstance(part, Tensor) for part in value):
        return len({(part.dim(), part.dtype) for part in value}) == 1
    are_alike = any(all(isinstance(part, kind) for part in value) for kind in (Mapping, tuple, list))
    return are_alike and all(tensors_within(part) for part in value)


def calls_in(value: Any, function: Callable[..., Any]) -> list[Any]:
    """Returns the calls in a saved or returned value. A list is one call only if the function asks for just that."""
    if isinstance(value, list) and not value:
        return []
    if not may_be_calls(value):
        return [value]
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # as for TorchScript
        return list(value)
    required = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if isinstance(value[0], Tensor) and len(required) > 1:  # They are its arguments.
        return [value]
    if required and _takes_a_list(required[0], value[0]):
        return [value]
    return list(value)


def _takes_a_list(parameter: inspect.Parameter, element: Any) -> bool:
    if isinstance(element, list | tuple):
        return False
    annotation = str(parameter.annotation).lower()
    if "list" in annotation or "sequence" in annotation:
        return True
    is_batch = isinstance(element, Tensor) and element.dim() == 4
    return parameter.name in _LIST_PARAMETERS and not is_batch


@dataclass(frozen=True)
class Beginning:
    """The calls that were read of a series."""

    calls: list[Any]
    is_whole: bool


def read_beginning(calls: Iterable[Any]) -> Beginning:
    """Reads a series up to its end or to the limits. Each call is copied, since a generator may reuse its buffer."""
    copies: list[Any] = []
    nbytes = 0
    with random_state_kept(), torch.no_grad():
        for call in calls:
            if len(copies) >= MAX_READ_CALLS or nbytes >= MAX_READ_BYTES:
                return Beginning(copies, is_whole=False)
            if isinstance(call, Mapping):
                call = dict(call)
            copies.append(map_tensors(uncounted_copy, call))
            nbytes += sum(x.nbytes for x in tensors_within(call))
    return Beginning(copies, is_whole=True)
