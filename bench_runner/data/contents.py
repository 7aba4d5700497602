"""Finds a model's inputs and its target in whatever a batch holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.status import DataError

_INPUT_KEYS = ("pixel_values", "image", "images", "input", "inputs", "data", "x", "mix", "mixture")
_TARGET_KEYS = ("labels", "label", "target", "targets", "mask", "masks", "y", "sources", "stems")


def tensors_of(content: Any, names: Sequence[str | None] = ()) -> list[Tensor]:
    """The inputs and then the target, if any. `names` are the keywords of the model's inputs."""
    if isinstance(content, list | tuple) and len(content) == 1 and isinstance(content[0], Mapping):
        content = content[0]  # as DALI returns it
    if isinstance(content, Mapping):
        inputs = [name for name in names if name in content] or [key for key in _INPUT_KEYS if key in content][:1]
        keys = [*inputs, *[key for key in _TARGET_KEYS if key in content and key not in inputs][:1]]
        content = [content[key] for key in keys] if inputs else list(content.values())
    parts = content if isinstance(content, list | tuple) else [content]
    tensors = [torch.as_tensor(part) for part in parts if isinstance(part, Tensor | numpy.ndarray)]
    if not tensors:
        raise DataError("A batch holds no tensor. Return (input, target), or a dict with such keys as image and label.")
    return tensors
