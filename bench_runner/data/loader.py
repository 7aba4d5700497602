"""A rank's loader: batches without end for the steady state, or epoch by epoch."""

import math
import multiprocessing
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from bench_runner.config.config import Config
from bench_runner.data.batches import Batch, IndexedBatches, Schedule, StreamedBatches
from bench_runner.data.contents import tensors_of
from bench_runner.data.items import Items, Wanted
from bench_runner.data.sources.build import build_data
from bench_runner.devices import ranks
from bench_runner.models.user_code import import_target
from bench_runner.status import DataError


def _unchanged(batch: Any) -> Any:
    return batch


class Loader:
    def __init__(self, config: Config, wanted: Wanted, is_for_gpu: bool) -> None:
        self.options = options = config.data
        self._wanted, self._is_for_gpu = wanted, is_for_gpu
        self.source = source = build_data(options, wanted)
        self.collate = source.collate if isinstance(source, Items) else default_collate
        if ":" in options.collate:
            self.collate = import_target(options.collate)
        drops = config.model.task_name == "separation" if options.drop_last is None else options.drop_last
        self._drop_last = wanted.is_training and (drops or not options.is_real)
        self.makes_own_batches = not isinstance(source, Items | IterableDataset)
        self.workers = 0 if self.makes_own_batches else options.workers
        self._of_epochs: DataLoader[Batch] | None = None
        self._was_iterated = False
        self.schedule: Schedule | None = None
        if isinstance(source, Items):
            seed = wanted.seed if options.shuffle and wanted.is_training else None
            share = (ranks.own(), ranks.count(), wanted.is_training)
            self.schedule = Schedule(len(source), wanted.batch_size, seed, self._drop_last, *share)
            if not len(source) or (wanted.is_training and not self.schedule.batches):
                raise self._too_small(f"{len(source)} items")

    def _too_small(self, what: str) -> DataError:
        return DataError(
            f"The data set has {what}, which is no whole batch of {self._wanted.batch_size * ranks.count()}. "
            "Lower batch_size, or set data.drop_last=false."
        )

    @property
    def items(self) -> int | None:
        return None if self.makes_own_batches else _length(self.source)

    @property
    def batches(self) -> int | None:
        """In one pass on this rank, if that is known."""
        if self.schedule:
            return self.schedule.batches
        if (length := _length(self.source)) is None or self.makes_own_batches:
            return length
        return (math.floor if self._drop_last else math.ceil)(length / self._wanted.batch_size)

    @property
    def depth(self) -> int:
        """The batches that can be waiting. An iterable's own queue is hidden, so this is generous with it."""
        own = getattr(self.source, "num_workers", 2) * (getattr(self.source, "prefetch_factor", None) or 2)
        return own if self.makes_own_batches else self.workers * self.options.prefetch_factor

    @property
    def round(self) -> int:
        """Workers deliver together, so only so many batches in a row show their pace."""
        return max(1, getattr(self.source, "num_workers", 1) if self.makes_own_batches else self.workers)

    def endless(self) -> Iterator[Batch]:
        """The workers go on from one pass to the next, so that no start-up is in the steady state."""
        yield from self._iterate(None)
        raise self._too_small("too few items")

    def epoch(self, number: int, repeat: int = 1) -> Iterator[Batch]:
        yield from self._iterate(range(number * repeat, (number + 1) * repeat))

    def _iterate(self, passes: range | None) -> Iterator[Batch]:
        if self.makes_own_batches:
            return self._as_they_come(passes)
        if self.schedule:
            self.schedule.passes = passes
        if passes is None:
            return iter(self._data_loader(None, persists=False))
        if self._of_epochs is None:
            self._of_epochs = self._data_loader(len(passes), self.options.persistent_workers)
        return iter(self._of_epochs)

    def _data_loader(self, passes: int | None, persists: bool) -> DataLoader[Batch]:
        dataset: Any
        if isinstance(self.source, Items):
            dataset = IndexedBatches(self.source, self.collate, self._wanted.seed)
        else:
            dataset = StreamedBatches(self.source, self.collate, self._wanted.batch_size, self._drop_last, passes)
        with_workers: dict[str, Any] = {
            "prefetch_factor": self.options.prefetch_factor,
            "persistent_workers": persists,
            # Named, because Python 3.14's default takes seconds to start and cannot take every data set.
            "multiprocessing_context": multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn"),
        }
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=self.schedule,
            collate_fn=_unchanged,
            num_workers=self.workers,
            pin_memory=self.options.pin_memory and self._is_for_gpu,
            generator=torch.Generator().manual_seed(self._wanted.seed + ranks.own()),
            **(with_workers if self.workers else {}),
        )

    def _as_they_come(self, passes: range | None) -> Iterator[Batch]:
        for _ in count() if passes is None else passes:
            if self._was_iterated and isinstance(self.source, Iterator):  # A generator gives its batches only once.
                self.source = build_data(self.options, self._wanted)
            assert isinstance(self.source, Iterable)
            self._was_iterated, is_empty = True, True
            for content in self.source:
                is_empty = False
                yield Batch(content, len(tensors_of(content)[0]), 0, {})
            if is_empty:
                raise DataError("The data set gave no batch.")

    def time_to_first_batch(self) -> float:
        """Of an epoch after the first, which is what persistent workers shorten."""
        if self.options.persistent_workers and self.schedule:
            self.schedule.batches, whole = 1, self.schedule.batches
            list(self.epoch(0))
            self.schedule.batches = whole
        start = time.perf_counter()
        next(batches := self.epoch(1))
        seconds = time.perf_counter() - start
        del batches
        self._of_epochs = None
        return seconds


def _length(source: object) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # as a DataLoader of an IterableDataset raises
        return None
