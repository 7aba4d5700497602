"""Describes a model's example input as `model.input` does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bench_runner.errors import UsageError


def describe_example(example: Any) -> tuple[list[Any], int]:
    """The inputs, and the example's batch size. A shape is passed on as it is."""
    if isinstance(example, Mapping):
        named = list(example.items())
    elif isinstance(example, Tensor | list | tuple):
        named = [(None, part) for part in ([example] if isinstance(example, Tensor) else example)]
    else:
        raise UsageError(f"example must be a tensor, several of them or a shape, not {type(example).__name__}.")
    tensors = [part for _, part in named if isinstance(part, Tensor)]
    if not tensors and not isinstance(example, Mapping):
        return list(example), 1
    if len(tensors) != len(named) or not tensors or not tensors[0].dim():
        raise UsageError("example must hold only tensors, and the first must have a batch axis.")
    batch_size = len(tensors[0])
    return [_describe(tensor, batch_size) | {"name": name} for name, tensor in named], batch_size


def _describe(tensor: Tensor, batch_size: int) -> dict[str, Any]:
    shape = ["batch" if axis == 0 and size == batch_size else size for axis, size in enumerate(tensor.shape)]
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        return {"shape": shape, "dtype": "float" if tensor.is_floating_point() else "bool"}
    if tensor.is_complex():
        raise UsageError("A complex input cannot be made up. Wrap the module so that it takes real numbers.")
    return {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch."), "high": max(1, int(tensor.max()) + 1)}
