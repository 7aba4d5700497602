"""Gradient accumulation: a batch goes through the model as micro-batches, and their gradients add up."""

from collections.abc import Iterator
from typing import Any

import numpy
from torch import Tensor
from torch.utils._pytree import tree_map

from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import map_tensors


def items_in(batch: Any) -> int:
    """Returns the length of the batch's first tensor that has one."""
    lengths = (len(x) for x in tensors_within(batch) if x.dim())
    return next(filter(None, lengths), 1)


def micro_batches(batch: Any, count: int) -> Iterator[tuple[float, Any]]:
    """Yields each micro-batch with its share of the items, which weighs its loss.

    Tensors, arrays and lists of plain values are cut if they have an entry for each item. All else stays whole.
    """
    items = items_in(batch) if count > 1 else 1
    count = min(count, items)
    if count == 1:
        yield 1.0, batch
        return
    for index in range(count):
        start = index * items // count
        end = (index + 1) * items // count
        yield (end - start) / items, _cut(batch, items, slice(start, end))


def _cut(batch: Any, items: int, part: slice) -> Any:
    def cut_tensor(x: Tensor) -> Tensor:
        if x.shape[:1] == (items,):
            return x[part]
        return x

    def is_plain_column(value: Any) -> bool:
        if isinstance(value, numpy.ndarray):
            return value.shape[:1] == (items,)
        is_texts = type(value) is tuple and all(isinstance(entry, str) for entry in value)  # as default_collate gives
        return (is_texts or type(value) is list) and len(value) == items and not tensors_within(value)

    def cut_plain(value: Any) -> Any:
        if is_plain_column(value):
            return value[part]
        return value

    return map_tensors(cut_tensor, tree_map(cut_plain, batch, is_leaf=is_plain_column))
