"""A rank's loader: batches without end for the steady state, or epoch by epoch."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from bench_runner.config.config import Config
from bench_runner.data.batches import Batch, Collate, IndexedBatches, Schedule, StreamedBatches, divide
from bench_runner.data.contents import tensors_of
from bench_runner.data.items import Items, Stream, Wanted
from bench_runner.data.sources.build import build_data
from bench_runner.devices import ranks
from bench_runner.models.imports.user_code import import_target
from bench_runner.status import DataError

_LEAST_READ_S = 0.001  # of a batch, for a cache to matter
_CACHED_SHARE = 0.25  # of the first pass's reading time
_KEPT_CACHE = (
    "Reading became far quicker after the first epoch. If the data set caches in its workers, a training run has "
    "this speed only with data.persistent_workers=true."
)


def _unchanged(batch: Any) -> Any:
    return batch


class Loader:
    """Loads the configured data set, which has indices, is an IterableDataset, or makes its own batches."""

    def __init__(self, config: Config, wanted: Wanted, is_for_gpu: bool) -> None:
        self.options = config.data
        self._wanted = wanted
        self._is_for_gpu = is_for_gpu
        self.source = build_data(self.options, wanted)
        self.collate = self._choose_collate()
        self._drop_last = wanted.is_training and _drops_last_in_training(config)
        self.makes_own_batches = not isinstance(self.source, Items | IterableDataset)
        self.workers = 0 if self.makes_own_batches else self.options.workers
        self._epoch_loader: DataLoader[Batch] | None = None  # kept between epochs, for its persistent workers
        self._was_iterated = False
        self.seeds_items = False  # as in `IndexedBatches`
        self.schedule: Schedule | None = None
        if isinstance(self.source, Items):
            self.schedule = self._make_schedule(len(self.source))

    def _choose_collate(self) -> Collate:
        if ":" in self.options.collate:
            return import_target(self.options.collate)
        if isinstance(self.source, Items | Stream):
            return self.source.collate
        return default_collate

    def _make_schedule(self, size: int) -> Schedule:
        wanted = self._wanted
        schedule = Schedule(
            size,
            wanted.batch_size,
            seed=wanted.seed if self.options.shuffle and wanted.is_training else None,
            drop_last=self._drop_last,
            rank=ranks.rank(),
            ranks=ranks.count(),
            pads=wanted.is_training,
        )
        if not size or (wanted.is_training and not schedule.batches):
            raise self._too_small(f"{size} items")
        return schedule

    def _too_small(self, what: str) -> DataError:
        return DataError(
            f"The data set has {what}, which is no whole batch of {self._wanted.batch_size * ranks.count()}. "
            "Lower batch_size, or set data.drop_last=false."
        )

    @property
    def items(self) -> int | None:
        """The number of items in the data set, if that is known."""
        if self.makes_own_batches:
            return None
        return _length(self.source)

    @property
    def batches(self) -> int | None:
        """The number of batches in one pass on this rank, if that is known."""
        if self.schedule:
            return self.schedule.batches
        length = _length(self.source)
        if length is None or self.makes_own_batches:
            return length
        return divide(length, self._wanted.batch_size, self._drop_last)

    @property
    def depth(self) -> int:
        """The number of batches that can be waiting. An iterable's queue is hidden, so this is generous with it."""
        if self.makes_own_batches:
            prefetch_factor = getattr(self.source, "prefetch_factor", None) or 2
            return getattr(self.source, "num_workers", 2) * prefetch_factor
        return self.workers * self.options.prefetch_factor

    @property
    def round(self) -> int:
        """The number of batches in a row that show the loader's pace, since its workers deliver together."""
        if self.makes_own_batches:
            return max(1, getattr(self.source, "num_workers", 1))
        return max(1, self.workers)

    def endless(self) -> Iterator[Batch]:
        """Yields batches without end. The workers go on from pass to pass, so that no start-up is among them."""
        batches = self._iterate(None)
        if self.workers and self.schedule and not self.options.persistent_workers:
            batches = self._watching_for_cache(batches, self.schedule.batches)
        yield from batches
        raise self._too_small("too few items")

    def _watching_for_cache(self, batches: Iterator[Batch], in_pass: int) -> Iterator[Batch]:
        """Passes the batches on, and warns if later passes are read far quicker than the first.

        A training run's workers would end with each epoch, and lose a cache that these have kept.
        """
        first_pass_s = None
        read_s = []
        for batch in batches:
            yield batch
            read_s.append(batch.seconds["read"])
            if len(read_s) < in_pass:
                continue
            pass_s = statistics.median(read_s)
            read_s = []
            first_pass_s = first_pass_s or pass_s
            if first_pass_s > _LEAST_READ_S and pass_s < _CACHED_SHARE * first_pass_s:
                self._wanted.warn(_KEPT_CACHE)
                break
        yield from batches

    def epoch(self, number: int, repeat: int = 1) -> Iterator[Batch]:
        """Yields the batches of one epoch, which passes over the data set `repeat` times."""
        yield from self._iterate(range(number * repeat, (number + 1) * repeat))

    def _iterate(self, passes: range | None) -> Iterator[Batch]:
        if self.makes_own_batches:
            return self._batches_of_source(passes)
        if self.schedule:
            self.schedule.passes = passes
        if passes is None:
            return iter(self._data_loader(None, persistent_workers=False))
        if self._epoch_loader is None:
            self._epoch_loader = self._data_loader(len(passes), self.options.persistent_workers)
        return iter(self._epoch_loader)

    def _data_loader(self, passes: int | None, persistent_workers: bool) -> DataLoader[Batch]:
        dataset: IndexedBatches | StreamedBatches
        if isinstance(self.source, Items):
            dataset = IndexedBatches(self.source, self.collate, self._wanted.seed, self.seeds_items)
        else:
            dataset = StreamedBatches(
                self.source, self.collate, self._wanted.batch_size, drop_last=self._drop_last, passes=passes
            )
        worker_options: dict[str, Any] = {}
        if self.workers:
            # Named, because Python 3.14's default takes seconds to start and cannot take every data set.
            start_method = "fork" if sys.platform == "linux" else "spawn"
            worker_options = {
                "prefetch_factor": self.options.prefetch_factor,
                "persistent_workers": persistent_workers,
                "multiprocessing_context": multiprocessing.get_context(start_method),
            }
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=self.schedule,
            collate_fn=_unchanged,
            num_workers=self.workers,
            pin_memory=self.options.pin_memory and self._is_for_gpu,
            generator=torch.Generator().manual_seed(self._wanted.seed + ranks.rank()),
            **worker_options,
        )

    def _batches_of_source(self, passes: range | None) -> Iterator[Batch]:
        """Yields the batches of a data set that makes them itself, such as a DataLoader."""
        for _ in count() if passes is None else passes:
            if self._was_iterated and isinstance(self.source, Iterator):  # A generator gives its batches only once.
                self.source = build_data(self.options, self._wanted)
            assert isinstance(self.source, Iterable)
            self._was_iterated = True
            is_empty = True
            for content in self.source:
                is_empty = False
                yield Batch(content, items=len(tensors_of(content)[0]), worker=0, seconds={})
            if is_empty:
                raise DataError("The data set gave no batch.")

    def time_to_first_batch(self) -> float:
        """The seconds until the first batch of an epoch after the first, which is what persistent workers shorten."""
        if self.options.persistent_workers and self.schedule:
            # An epoch of one batch starts the workers.
            batches_in_pass = self.schedule.batches
            self.schedule.batches = 1
            list(self.epoch(0))
            self.schedule.batches = batches_in_pass
        start = time.perf_counter()
        batches = self.epoch(1)
        next(batches)
        seconds = time.perf_counter() - start
        del batches  # This ends the workers, and must not be timed.
        self._epoch_loader = None
        return seconds


def _drops_last_in_training(config: Config) -> bool:
    if not config.data.is_real:
        return True
    if config.data.drop_last is None:
        return config.model.task_name == "separation"
    return config.data.drop_last


def _length(source: object) -> int | None:
    try:
        if isinstance(source, Sized):
            return len(source)
        return None
    except TypeError:  # as a DataLoader of an IterableDataset raises
        return None
