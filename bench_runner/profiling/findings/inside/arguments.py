"""Reads and copies the tensors in a call's arguments and results."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from itertools import islice
from typing import Any

import torch
from torch import Tensor

_MOST_ITEMS = 16
_PLAIN = (Tensor, torch.nn.Parameter)  # A subclass could see, and count, what we do with it.
_CONSTANTS = (type(None), bool, int, float, str, bytes, Enum, torch.dtype, torch.device)


class OpaqueArgumentError(Exception):
    """An argument is an object that we cannot copy, such as a cache of keys and values."""


def named_tensors(value: object, name: str = "", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """Yields the first tensors of a nested value, each with the key that it lies under."""
    if isinstance(value, Tensor):
        if type(value) in _PLAIN and value.layout is torch.strided and not (value.is_nested or value.is_meta):
            yield name, value
    elif depth == 0:
        return
    elif isinstance(value, list | tuple):
        for item in value[:_MOST_ITEMS]:
            yield from named_tensors(item, name, depth - 1)
    elif isinstance(value, Mapping):
        for key, item in islice(value.items(), _MOST_ITEMS):
            yield from named_tensors(item, str(key), depth - 1)
    elif dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        yield from named_tensors(getattr(value, "__dict__", None), name, depth)


def tensors(value: object) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns a copy of a nested value, with the function applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(function, item) for item in value))
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    raise OpaqueArgumentError
