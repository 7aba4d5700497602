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
from bench_runner.models.state import seed_everything

Collate = Callable[[list[Any]], Any]
BatchIndices = tuple[int, list[int]]  # the number of a pass over the data set, and the indices of one batch in it


class Batch(NamedTuple):
    content: Any
    items: int
    worker: int  # the id of the loader's worker that made it
    seconds: dict[str, float]  # by stage


def _timed_collate(items: list[Any], seconds: dict[str, float], collate: Collate) -> Batch:
    """The batch of these items, with the time of collating added to `seconds`."""
    start = time.perf_counter()
    content = collate(items)
    collate_s = time.perf_counter() - start
    worker = get_worker_info()
    return Batch(content, len(items), worker=worker.id if worker else 0, seconds=seconds | {"collate": collate_s})


class IndexedBatches(Dataset[Batch]):
    """The batches of a data set that has indices. A `Schedule` is its sampler."""

    def __init__(self, items: Items, collate: Collate, seed: int, seeds_items: bool = False) -> None:
        """With `seeds_items`, the global generators are seeded for each item, so that workers change none."""
        self._seeds_items = seeds_items
        self._items = items
        self._collate = collate
        self._seed = seed

    def load(self, batch: BatchIndices) -> tuple[list[Any], dict[str, float]]:
        """A batch's items, and the seconds that reading and transforming them took."""
        pass_number, indices = batch
        items = []
        read_s = 0.0
        transform_s = 0.0
        transforming_before_s = self._items.transforming_s()
        for index in indices:
            if self._seeds_items:
                seed_everything(random.Random(f"{self._seed} {pass_number} {index}").getrandbits(32))
            start = time.perf_counter()
            item = self._items.read(index)
            middle = time.perf_counter()
            items.append(self._items.transform(item, random.Random(f"{self._seed} {pass_number} {index}")))
            transform_s += time.perf_counter() - middle
            read_s += middle - start
        if transforming_before_s is None:
            return items, {"read": read_s}
        within_read_s = (self._items.transforming_s() or 0.0) - transforming_before_s
        return items, {"read": read_s - within_read_s, "transform": transform_s + within_read_s}

    def __getitem__(self, batch: Any) -> Batch:
        items, seconds = self.load(batch)
        return _timed_collate(items, seconds, self._collate)


class StreamedBatches(IterableDataset[Batch]):
    """The batches of an IterableDataset, which has to share its items out among workers and ranks itself."""

    def __init__(self, dataset: Any, collate: Collate, batch_size: int, drop_last: bool, passes: int | None) -> None:
        """With no `passes`, it starts over without end."""
        self._dataset = dataset
        self._collate = collate
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._passes = passes

    def __iter__(self) -> Iterator[Batch]:
        passes = range(self._passes) if self._passes else count()
        for _ in passes:
            stream = iter(self._dataset)
            is_empty = True
            while True:
                start = time.perf_counter()
                items = list(islice(stream, self._batch_size))
                if not items or (self._drop_last and len(items) < self._batch_size):
                    break
                is_empty = False
                yield _timed_collate(items, {"read": time.perf_counter() - start}, self._collate)
            if is_empty:
                return


def divide(total: int, size: int, drop_last: bool) -> int:
    """The number of groups of `size` in `total`, with or without an incomplete last one."""
    if drop_last:
        return total // size
    return math.ceil(total / size)


class Schedule:
    """The batches of one rank. Each pass is shuffled by its number, alike on all ranks, and then shared out."""

    def __init__(
        self, size: int, batch_size: int, seed: int | None, drop_last: bool, rank: int, ranks: int, pads: bool
    ) -> None:
        """With no `seed`, nothing is shuffled. With `pads`, every rank has as many items, as in DistributedSampler."""
        self._size = size
        self._batch_size = batch_size
        self._seed = seed
        self._rank = rank
        self._ranks = ranks
        self._padded_size = size
        if pads:
            self._padded_size = ranks * divide(size, ranks, drop_last)
        items_on_rank = len(range(rank, self._padded_size, ranks))
        self.batches = divide(items_on_rank, batch_size, drop_last)  # in each pass
        self.items = min(items_on_rank, self.batches * batch_size)
        self.passes: Sequence[int] | None = None  # the numbers of those that the next iteration makes; None: no end
        self.only: Sequence[int] | None = None  # If set, each pass makes just these batches of the first one.

    def __iter__(self) -> Iterator[BatchIndices]:
        passes = count() if self.passes is None else self.passes
        for pass_number in passes:
            for _, indices in self._batches_of(pass_number):
                yield pass_number, indices

    def places(self, pass_number: int) -> Iterator[tuple[int, int]]:
        """Yields the position in a pass of each item that it makes, and its index in the data set."""
        for start, indices in self._batches_of(pass_number):
            yield from enumerate(indices, start)

    def _batches_of(self, pass_number: int) -> Iterator[tuple[int, list[int]]]:
        """Yields the position of each batch's first item, and the indices of all of them."""
        if self.only:
            pass_number = 0
        order = torch.arange(self._size)
        if self._seed is not None:
            order = torch.randperm(self._size, generator=torch.Generator().manual_seed(self._seed + pass_number))
        positions = torch.arange(self._padded_size)[self._rank :: self._ranks] % self._size
        indices = order[positions]
        for batch in self.only or range(self.batches):
            start = batch * self._batch_size
            yield start, indices[start : start + self._batch_size].tolist()
