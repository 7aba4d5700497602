"""Finds the tensors in whatever a model returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(output):
        yield from tensors_in(vars(output))


def main_output(output: Any) -> Tensor:
    """The tensor that the loss is taken on."""
    for tensor in tensors_in(output):
        return tensor
    raise TypeError(f"The model returned {type(output).__name__}, which holds no tensor.")


def is_finite(output: Any) -> bool:
    return all(bool(torch.isfinite(tensor).all()) for tensor in tensors_in(output))
