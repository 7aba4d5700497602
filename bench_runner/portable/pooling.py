"""Turns a transformer's token embeddings into one for each text, as the modules of sentence-transformers do."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench_runner.portable.arguments import CallForm, TensorsOnly

EMBEDDING = "sentence_embedding"


class Pooled(TensorsOnly):
    """Wraps a model of transformers to return each text's embedding, and then the model's own outputs.

    Those of padded positions are zeros, so that no output depends on how far a batch was padded.
    """

    added_outputs = (EMBEDDING,)

    def __init__(
        self, inner: nn.Module, form: CallForm, method: str | None = None, *, modes: Sequence[str], head: nn.Module
    ) -> None:
        """The embeddings of all `modes` of pooling are joined, and then go through `head`."""
        super().__init__(inner, form, method)
        self.modes = tuple(modes)
        self.head = head

    def call(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().call(*args, **kwargs)
        tokens = outputs["last_hidden_state"]
        if args:
            kwargs = inspect.signature(self.inner.forward).bind(*args, **kwargs).arguments
        mask = kwargs.get("attention_mask")
        if mask is None:
            mask = torch.ones_like(tokens[:, :, 0])
        is_real = (mask != 0).unsqueeze(-1)
        tokens = torch.where(is_real, tokens, 0.0)
        pooled = torch.cat([_pool(mode, tokens.float(), is_real) for mode in self.modes], -1)
        return {EMBEDDING: self.head(pooled.to(tokens.dtype)), **outputs, "last_hidden_state": tokens}


def _pool(mode: str, tokens: Tensor, is_real: Tensor) -> Tensor:
    """Pools over the positions, of which the padded ones hold zeros. Padding may be on either side."""
    if mode == "max":
        return torch.where(is_real, tokens, -torch.inf).amax(1)
    ones = is_real.float()
    count = ones.sum(1).clamp(min=1e-9)
    if mode == "mean":
        return tokens.sum(1) / count
    if mode == "mean_sqrt_len_tokens":
        return tokens.sum(1) / count.sqrt()

    rank = ones.cumsum(1)  # It picks a position with no argmax, whose ties each runtime breaks in its own way.
    if mode == "cls":
        return (tokens * (rank == 1)).sum(1)
    if mode == "lasttoken":
        return (tokens * (rank == count.unsqueeze(1))).sum(1)
    assert mode == "weightedmean"
    weights = (rank > 0).float().cumsum(1) * ones
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class Dense(nn.Module):
    """A linear layer with an activation, and perhaps a residual connection."""

    def __init__(self, linear: nn.Linear, activation: nn.Module, residual: nn.Module | None) -> None:
        super().__init__()
        self.linear = linear
        self.activation = activation
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(x))
        if self.residual is not None:
            output = output + self.residual(x)
        return output


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)


class Truncate(nn.Module):
    """Keeps an embedding's first dimensions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]
