"""Finds a model's inputs and its target in whatever a batch holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.portable.arguments import tensors_within
from bench_runner.status import DataError

_INPUT_KEYS = ("pixel_values", "image", "images", "input", "inputs", "data", "x", "mix", "mixture")
_TARGET_KEYS = ("labels", "label", "target", "targets", "mask", "masks", "y", "sources", "stems")


def tensors_of(content: Any, names: Sequence[str | None] = ()) -> list[Tensor]:
    """A batch's inputs and then its target, if any. `names` are the keywords of the model's inputs."""
    content = _unwrapped(content)
    if isinstance(content, Mapping):
        parts = [content[key] for key in _keys_of_mapping(content, names)]
    elif isinstance(content, list | tuple):
        parts = list(content)
    else:
        parts = [content]
    tensors = [torch.as_tensor(part) for part in parts if isinstance(part, Tensor | numpy.ndarray)]
    if not tensors:  # They may all be nested, as for a step of the user's.
        tensors = [tensor for tensor in tensors_within(content) if tensor.dim()]
    if not tensors:
        raise DataError("A batch holds no tensor. Return (input, target), or a dict with such keys as image and label.")
    return tensors


def named_parts(content: Any) -> dict[str, object]:
    """All that a batch holds, by key or position. Its input comes first, and then its target."""
    content = _unwrapped(content)
    if isinstance(content, Mapping):
        return {str(key): content[key] for key in (*_keys_of_mapping(content, ()), *content)}
    if not isinstance(content, list | tuple):
        content = [content]
    return {str(position): part for position, part in enumerate(content)}


def _unwrapped(content: Any) -> Any:
    if isinstance(content, list | tuple) and len(content) == 1 and isinstance(content[0], Mapping):
        return content[0]  # as DALI returns it
    return content


def _keys_of_mapping(content: Mapping[Any, Any], names: Sequence[str | None]) -> list[Any]:
    """The keys of the inputs and the target, or all keys in order if none is known."""
    inputs = [name for name in names if name is not None and name in content]
    if not inputs:
        inputs = [key for key in _INPUT_KEYS if key in content][:1]
    if not inputs:
        return list(content)
    targets = [key for key in _TARGET_KEYS if key in content and key not in inputs]
    return [*inputs, *targets[:1]]
