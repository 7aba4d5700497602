"""Recognises a call of transformers' `generate`, and the tokens in its result. Agents import this."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def is_generate(module: nn.Module, method: str) -> bool:
    """Returns whether the method is a `generate` that transformers defines."""
    function = getattr(type(module), method, None)
    return method == "generate" and str(getattr(function, "__module__", "")).startswith("transformers.")


def tokens_of(output: Any) -> Tensor | None:
    """Returns None for a result that is no text, such as the sound of a model that speaks."""
    if isinstance(output, Mapping):
        output = output.get("sequences")
    if isinstance(output, Tensor) and output.dim() == 2 and not output.is_floating_point():
        return output
    return None
