"""Gradient accumulation: a batch goes through the model as micro-batches, and their gradients add up."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


def micro_batches(batch: Any, count: int) -> Iterator[tuple[float, Any]]:
    """Yields each micro-batch with its share of the items, which weighs its loss.

    The first tensor's first axis counts the items. A tensor of another length there goes whole into each micro-batch.
    """
    leaves, structure = tree_flatten(batch)
    lengths = [len(x) if isinstance(x, Tensor) and x.dim() else 0 for x in leaves]
    items = next(filter(None, lengths), 1)
    count = min(count, items)
    if count == 1:
        yield 1.0, batch
        return
    for index in range(count):
        start = index * items // count
        end = (index + 1) * items // count
        slices = [x[start:end] if length == items else x for x, length in zip(leaves, lengths, strict=True)]
        yield (end - start) / items, tree_unflatten(slices, structure)
