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


def main_output(output: Any, key: str | int | None = None) -> Tensor:
    """The tensor that the loss is taken on: the one at `key` (such as `aux.0`), or else the likeliest."""
    if key is None and isinstance(output, Tensor):
        return output
    if key is not None:
        for part in str(key).split("."):
            parts = _parts(output)
            if part not in parts:
                raise KeyError(f"model.output={key} is not in the output, which has: {', '.join(parts) or 'no parts'}")
            output = parts[part]
    elif usual := [name for name in ("logits", "out") if name in _parts(output)]:
        output = _parts(output)[usual[0]]
    for tensor in tensors_in(output):
        return tensor
    raise TypeError(f"The model returned {type(output).__name__}, which holds no tensor.")


def _parts(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {str(name): item for name, item in output.items()}
    if isinstance(output, list | tuple):
        named = dict(zip(getattr(output, "_fields", ()), output, strict=False))
        return {str(index): item for index, item in enumerate(output)} | named
    return vars(output) if dataclasses.is_dataclass(output) else {}


def is_finite(output: Any) -> bool:
    return all(bool(torch.isfinite(tensor).all()) for tensor in tensors_in(output))
