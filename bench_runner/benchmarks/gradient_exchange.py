"""Averages the gradients of the user's own step over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from bench_runner.portable.whole_step import trained_weights

_ROUNDING = 1e-7  # of the sum of a weight's magnitudes


class _Weights(nn.Module):
    """Holds the weights for DistributedDataParallel. Its forward pass returns the losses that it is given."""

    def __init__(self, model: nn.Module, weights: Sequence[Tensor]) -> None:
        super().__init__()
        # Only from these layers does DistributedDataParallel learn that a gradient is sparse.
        tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self.sparse = nn.ModuleList(table for table in tables if table.sparse)
        taken = set(self.sparse.parameters())
        # An optimizer may hold a plain tensor, which `register_parameter` refuses.
        vars(self)["_parameters"] = {str(index): x for index, x in enumerate(weights) if x not in taken}

    def forward(self, losses: Any) -> Any:
        return losses


class GradientExchange:
    """Has DistributedDataParallel average the gradients during a backward pass, in its usual buckets.

    It is told of each backward pass and not of each forward pass, so a step may call any parts, and several times.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weights = trained_weights(model)
        self._shared = DistributedDataParallel(_Weights(model, self._weights), find_unused_parameters=True)
        self._is_paused = False

    @contextmanager
    def __call__(self, losses: Any) -> Iterator[Any]:
        """Yields the losses to run the backward pass on."""
        if self._is_paused:
            yield losses
            for weight in self._weights:
                if weight.grad is not None:
                    weight.grad.detach().zero_()
            return
        with torch.enable_grad():
            shared_losses = self._shared(losses)
        yield shared_losses

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Exchanges nothing meanwhile. Gradients are zeroed instead, so that the ranks keep the same weights."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def problem(self) -> str | None:
        """Returns a text if the ranks' weights differ. All ranks must call it together."""
        weights = trained_weights(self._model)
        sums = torch.stack([weight.detach().abs().sum(dtype=torch.float64) for weight in weights])
        extremes = torch.stack([sums, -sums])
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        largest = extremes[0]
        least = -extremes[1]
        if not (largest - least > _ROUNDING * largest).any():
            return None
        return (
            "The ranks' weights have drifted apart, so this is no data-parallel training. Gradients are averaged in "
            "backward(), for the weights that are trainable before the first step. Drop world_size."
        )
