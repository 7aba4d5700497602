"""Gradient accumulation: a batch goes through the model in pieces, and their gradients add up."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


def pieces_of(batch: Any, count: int) -> Iterator[tuple[float, Any]]:
    """Each with its share of the items, which weighs its loss.

    The first tensor's first axis counts the items. A tensor of another length there goes whole into each piece.
    """
    leaves, form = tree_flatten(batch)
    lengths = [len(x) if isinstance(x, Tensor) and x.dim() else 0 for x in leaves]
    items = next(filter(None, lengths), 1)
    if (count := min(count, items)) == 1:
        yield 1.0, batch
        return
    for place in range(count):
        start, end = place * items // count, (place + 1) * items // count
        own = [x[start:end] if length == items else x for x, length in zip(leaves, lengths, strict=True)]
        yield (end - start) / items, tree_unflatten(own, form)
