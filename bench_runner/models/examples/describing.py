"""Turns the example that `benchmark` is given into keys of the config."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.models.examples.resizing import items_of
from bench_runner.models.pickled import users_code_by_value
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import map_tensors


def describe_example(example: Any, keeps_values: bool, folder: Path) -> tuple[dict[str, Any], int, Path | None]:
    """The model's keys, the example's batch size, and a file of its values if the keys lack them."""
    if not (tensors := tensors_within(example)):
        if keeps_values or not isinstance(example, list | tuple):
            wanted = "hold a tensor" if keeps_values else "be a tensor, several of them or a shape"
            raise UsageError(f"example must {wanted}, not {type(example).__name__}.")
        return {"input": list(example)}, 1, None
    parts = list(example) if isinstance(example, list | tuple) else [example]
    named = list(example.items()) if isinstance(example, Mapping) else [(None, part) for part in parts]
    if keeps_values or not (all(isinstance(part, Tensor) for _, part in named) and tensors[0].dim()):
        file = _saved(tuple(example) if isinstance(example, list) else example, folder)
        return {"example": file}, items_of(tensors), None
    batch_size = len(tensors[0])
    specs = [_describe(tensor, batch_size) | {"name": name} for name, tensor in named]
    return {"input": specs}, batch_size, _saved(tuple(tensors), folder)


def _saved(example: Any, folder: Path) -> Path:
    """Copies, since a view would be saved with all of its base."""
    copied = map_tensors(lambda x: x.detach().to("cpu", copy=True), example)
    try:
        with users_code_by_value():
            torch.save(copied, file := io.BytesIO(), pickle_module=cloudpickle)
    except Exception as error:
        raise UsageError(f"The example cannot be pickled: {error}. Remove what holds that.") from None
    path = folder / f"{hashlib.sha256(file.getvalue()).hexdigest()[:16]}.pt"
    with replacing(path) as temporary:
        temporary.write_bytes(file.getvalue())
    return path


def _describe(tensor: Tensor, batch_size: int) -> dict[str, Any]:
    shape = ["batch" if axis == 0 and size == batch_size else size for axis, size in enumerate(tensor.shape)]
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        return {"shape": shape, "dtype": "float" if tensor.is_floating_point() else "bool"}
    if tensor.is_complex():
        raise UsageError("A complex input cannot be made up. Add keep_values=True.")
    return {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch."), "high": max(1, int(tensor.max()) + 1)}
