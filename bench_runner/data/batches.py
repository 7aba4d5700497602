"""Makes batches inside the loader's workers, and times each part of that there."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from bench_runner.data.items import Items

Collate = Callable[[list[Any]], Any]
Order = tuple[int, list[int]]  # a pass's number, and the indices of one batch


class Batch(NamedTuple):
    content: Any
    items: int
    worker: int
    seconds: dict[str, float]  # by stage


def _worker() -> int:
    info = get_worker_info()
    return info.id if info else 0


class IndexedBatches(Dataset[Batch]):
    def __init__(self, items: Items, collate: Collate, seed: int) -> None:
        self._items, self._collate, self._seed = items, collate, seed

    def load(self, order: Order) -> tuple[list[Any], dict[str, float]]:
        number, indices = order
        loaded, read_s, transform_s, before_s = [], 0.0, 0.0, self._items.transforming_s()
        for index in indices:
            start = time.perf_counter()
            item = self._items.read(index)
            middle = time.perf_counter()
            loaded.append(self._items.transform(item, random.Random(f"{self._seed} {number} {index}")))
            read_s, transform_s = read_s + middle - start, transform_s + time.perf_counter() - middle
        if before_s is None:
            return loaded, {"read": read_s}
        within_s = (self._items.transforming_s() or 0.0) - before_s
        return loaded, {"read": read_s - within_s, "transform": transform_s + within_s}

    def __getitem__(self, order: Any) -> Batch:
        return _collated(*self.load(order), self._collate)


def _collated(items: list[Any], seconds: dict[str, float], collate: Collate) -> Batch:
    start = time.perf_counter()
    content = collate(items)
    return Batch(content, len(items), _worker(), seconds | {"collate": time.perf_counter() - start})


class StreamedBatches(IterableDataset[Batch]):
    """Of an IterableDataset, which has to share its items out among workers and ranks itself."""

    def __init__(self, dataset: Any, collate: Collate, batch_size: int, drop_last: bool, passes: int | None) -> None:
        self._dataset, self._collate = dataset, collate
        self._batch_size, self._drop_last, self._passes = batch_size, drop_last, passes

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self._passes) if self._passes else count():
            stream, is_empty = iter(self._dataset), True
            while True:
                start = time.perf_counter()
                items = list(islice(stream, self._batch_size))
                if not items or (self._drop_last and len(items) < self._batch_size):
                    break
                is_empty = False
                yield _collated(items, {"read": time.perf_counter() - start}, self._collate)
            if is_empty:
                return


class Schedule:
    """The batches of one rank. Each pass is shuffled by its number, alike on all ranks, and then shared out."""

    def __init__(
        self, size: int, batch_size: int, seed: int | None, drop_last: bool, rank: int, ranks: int, pads: bool
    ) -> None:
        """With `pads`, some items are repeated so that every rank has as many, as in DistributedSampler."""
        self._size, self._batch_size, self._seed, self._drop_last = size, batch_size, seed, drop_last
        self._rank, self._ranks = rank, ranks
        self._padded = size
        if pads:
            self._padded = ranks * (size // ranks if drop_last else math.ceil(size / ranks))
        own = len(range(rank, self._padded, ranks))
        self.batches = own // batch_size if drop_last else math.ceil(own / batch_size)
        self.passes: Sequence[int] | None = None  # the numbers of those that the next iteration makes; None: no end

    def __iter__(self) -> Iterator[Order]:
        for number in count() if self.passes is None else self.passes:
            order = torch.arange(self._size)
            if self._seed is not None:
                order = torch.randperm(self._size, generator=torch.Generator().manual_seed(self._seed + number))
            own = order[torch.arange(self._padded)[self._rank :: self._ranks] % self._size]
            for batch in range(self.batches):
                yield number, own[batch * self._batch_size : (batch + 1) * self._batch_size].tolist()
