"""Turns the example that `benchmark` is given into keys of the config."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.pickled import dumps, users_code_by_value
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import map_tensors


def describe_example(example: Any, keeps_values: bool, folder: Path) -> tuple[dict[str, Any], int, Path | None]:
    """Returns keys for the `model` section, the example's batch size, and a file of its values if the keys lack them.

    Plain tensors become `model.input`, which has only their shapes. Anything else is saved, as `model.example`.
    """
    tensors = tensors_within(example)
    if not tensors:
        if keeps_values:
            raise UsageError(f"example must hold a tensor, not {type(example).__name__}.")
        if not isinstance(example, list | tuple):
            raise UsageError(f"example must be a tensor, several of them or a shape, not {type(example).__name__}.")
        return {"input": list(example)}, 1, None
    arguments = _arguments_in(example)
    is_plain = all(isinstance(value, Tensor) for _, value in arguments) and tensors[0].dim() > 0
    if keeps_values or not is_plain:
        if isinstance(example, list):
            example = tuple(example)
        return {"example": _save(example, folder)}, batch_size_of(tensors), None
    batch_size = len(tensors[0])
    specs = [_describe(tensor, batch_size) | {"name": name} for name, tensor in arguments]
    return {"input": specs}, batch_size, _save(tuple(tensors), folder)


def _arguments_in(example: Any) -> list[tuple[str | None, Any]]:
    """Each argument of an example, after its keyword if it has one."""
    if isinstance(example, Mapping):
        return list(example.items())
    if isinstance(example, list | tuple):
        return [(None, value) for value in example]
    return [(None, example)]


def _save(example: Any, folder: Path) -> Path:
    """Saves an example in a file that is named by its contents."""
    # A view would be saved with all of its base.
    copied = map_tensors(lambda x: x.detach().to("cpu", copy=True), example)
    try:
        with users_code_by_value():
            content = dumps(copied)
    except Exception as error:
        raise UsageError(f"The example cannot be pickled: {error}. Remove what holds that.") from None
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.pt"
    with replacing(path) as temporary:
        temporary.write_bytes(content)
    return path


def _describe(tensor: Tensor, batch_size: int) -> dict[str, Any]:
    """The keys of a `TensorSpec` for tensors like this one."""
    shape: list[int | str] = list(tensor.shape)
    if shape[:1] == [batch_size]:
        shape[0] = "batch"
    if tensor.is_floating_point():
        return {"shape": shape, "dtype": "float"}
    if tensor.dtype == torch.bool:
        return {"shape": shape, "dtype": "bool"}
    if tensor.is_complex():
        raise UsageError("A complex input cannot be made up. Add keep_values=True.")
    return {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch."), "high": max(1, int(tensor.max()) + 1)}
