"""Saves a script's DataLoaders, and finds which tensors of their batches a module is given."""

import functools
import mmap
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cloudpickle
import numpy
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset, SubsetRandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench_runner.config.recording_file import InputSource
from bench_runner.models import pickled
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.wrapping import replace, wholly_uncompiled
from bench_runner.scripts.recording.candidate import ScriptLoader
from bench_runner.scripts.recording.first_call import host_copy

_MOST_BYTES = 2**31  # that a data set holds in memory
_MOST_LOADERS = 8
_RECENT_BATCHES = 3  # A script may fetch ahead.
_COMPARED_CALLS = 64
_SHUFFLES = {"SequentialSampler": False, "RandomSampler": True, "SeedableRandomSampler": True}
_TOO_LARGE = f"its data set holds more than the limit of {_MOST_BYTES // 2**30} GiB in memory"


class SeenBatch(NamedTuple):
    loader: int  # its place in `LoaderWatch.loaders`
    tensors: list[Tensor]  # copies, since the script may change them in place


class LoaderWatch:
    """Saves each loader before its first batch, when its data set has filled no cache and opened no file."""

    def __init__(self, folder: Path, as_overhead: Callable[[], AbstractContextManager[None]]) -> None:
        self.loaders: list[ScriptLoader] = []
        self.recent: deque[SeenBatch] = deque(maxlen=_RECENT_BATCHES)
        self._folder = folder
        self._as_overhead = as_overhead
        self._numbers: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # of loaders and their iterators

    def install(self, undoing: ExitStack, is_wanted: Callable[[], bool]) -> None:
        iterate = DataLoader.__iter__
        take_next = _BaseDataLoaderIter.__next__

        @wholly_uncompiled
        @functools.wraps(iterate)
        def saving(loader: DataLoader[Any]) -> _BaseDataLoaderIter:
            if loader not in self._numbers and is_wanted():
                with self._as_overhead():
                    self._numbers[loader] = len(self.loaders)
                    self.loaders.append(self._save(loader))
            iterator = iterate(loader)
            if loader in self._numbers:
                self._numbers[iterator] = self._numbers[loader]
            return iterator

        @wholly_uncompiled
        @functools.wraps(take_next)
        def noting(iterator: _BaseDataLoaderIter) -> Any:
            batch = take_next(iterator)
            if iterator in self._numbers:
                with self._as_overhead():
                    self.recent.append(SeenBatch(self._numbers[iterator], _copies_of(batch)))
            return batch

        replace(undoing, DataLoader, "__iter__", saving)
        replace(undoing, _BaseDataLoaderIter, "__next__", noting)

    def _save(self, loader: DataLoader[Any]) -> ScriptLoader:
        if len(self.loaders) >= _MOST_LOADERS:
            return ScriptLoader(obstacle=f"the script has used {_MOST_LOADERS} other loaders before")
        batches = loader.batch_sampler
        if batches is None or type(batches) is not BatchSampler:
            return ScriptLoader(obstacle="it has no batch_size, or a batch_sampler of its own")
        dataset = loader.dataset
        sampler = batches.sampler
        sampler_name = type(sampler).__name__
        if isinstance(dataset, IterableDataset):
            shuffle = False
        elif type(sampler) is SubsetRandomSampler:
            dataset = Subset(dataset, sampler.indices)
            shuffle = True
        elif isinstance(sampler, DistributedSampler) and sampler_name == "DistributedSampler":
            shuffle = sampler.shuffle
        elif sampler_name in _SHUFFLES:
            shuffle = _SHUFFLES[sampler_name]
        else:
            return ScriptLoader(obstacle=f"it draws its items with a {sampler_name}, which cannot be repeated")

        file = Path(tempfile.mkdtemp(dir=self._folder), "dataset.pt")
        obstacle = _save_parts((dataset, loader.collate_fn, loader.worker_init_fn), file)
        if obstacle:
            file.unlink(missing_ok=True)
            return ScriptLoader(obstacle=obstacle)
        keys = {
            "workers": loader.num_workers,
            "prefetch_factor": loader.prefetch_factor or 2,
            "persistent_workers": bool(loader.persistent_workers),
            "pin_memory": bool(loader.pin_memory),
            "shuffle": bool(shuffle),
            "drop_last": batches.drop_last,
        }
        return ScriptLoader(file=str(file), batch_size=batches.batch_size, keys=keys)


def _copies_of(batch: Any) -> list[Tensor]:
    with suppress(Exception):  # as for a sparse tensor
        return list(map(host_copy, tensors_within(batch)))
    return []


class _TooLarge(Exception):
    pass


class _DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives up early on too much data, and leaves a mapped array in its file."""

    _nbytes = 0

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, numpy.ndarray):
            mapped = _reduce_mapped(obj)
            if mapped:
                return mapped
            self._nbytes += obj.nbytes
        elif isinstance(obj, Tensor) and obj.layout == torch.strided:
            self._nbytes += obj.nbytes
        if self._nbytes > _MOST_BYTES:
            raise _TooLarge
        return super().reducer_override(obj)


def _reduce_mapped(array: numpy.ndarray) -> tuple[Any, ...] | None:
    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if not (isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename):
        return None
    if whole is array:
        order = "C" if whole.flags.c_contiguous else "F"
        mode = "r" if whole.mode == "r" else "c"  # which never writes to the file
        return numpy.memmap, (str(whole.filename), whole.dtype, mode, whole.offset, whole.shape, order)
    return numpy.ndarray, (array.shape, array.dtype, whole, array.ctypes.data - whole.ctypes.data, array.strides)


def _save_parts(parts: tuple[object, ...], file: Path) -> str | None:
    """Returns why they cannot be saved, if they cannot. Nothing is left out, since that may change the work."""
    try:
        with pickled.users_code_by_value():
            pickled.dump(parts, file, _DataPickler)
    except _TooLarge:
        return _TOO_LARGE
    except Exception as error:
        return f"its data set or collate function cannot be pickled ({error})"
    if file.stat().st_size > 2 * _MOST_BYTES:  # A pickle takes up to two bytes for one of an array's.
        return _TOO_LARGE
    return None


class BatchUse:
    """How the calls of one form come from the loaders' batches."""

    def __init__(self) -> None:
        self._calls: Counter[int] = Counter()  # by the loader
        self._sources: dict[int, list[set[InputSource]]] = {}  # for each input, those that have fitted every call

    def note(self, inputs: Sequence[Tensor], watch: LoaderWatch) -> None:
        if not watch.recent or self._calls.total() >= _COMPARED_CALLS:
            return
        batch = watch.recent[-1]
        sources: list[set[InputSource]] = [set() for _ in inputs]
        for recent in reversed(watch.recent):
            found = [_sources_of(x, recent.tensors) for x in inputs]
            if all(found):
                batch = recent
                sources = found
                break
        earlier = self._sources.get(batch.loader, sources)
        self._sources[batch.loader] = [first & second for first, second in zip(earlier, sources, strict=True)]
        self._calls[batch.loader] += 1

    def loader(self, watch: LoaderWatch) -> ScriptLoader:
        """Returns the loader that most calls have followed."""
        if not self._calls:
            return ScriptLoader(obstacle="the script takes no batch from a DataLoader before it calls the module")
        [(number, _)] = self._calls.most_common(1)
        sources = self._sources[number]
        if not all(sources):
            return watch.loaders[number]
        plainest = [min(found, key=lambda source: (source.item_shape is not None, source.index)) for found in sources]
        return replace_fields(watch.loaders[number], inputs=plainest)


def _sources_of(x: Tensor, batch: Sequence[Tensor]) -> set[InputSource]:
    """Returns each way to get an input from a batch's tensor, by at most casting it and reshaping its items."""
    sources = set()
    for index, loaded in enumerate(batch):
        if not x.dim() or loaded.shape[:1] != x.shape[:1] or loaded.numel() != x.numel():
            continue
        dtype = None
        if loaded.dtype != x.dtype and not (loaded.is_floating_point() and x.is_floating_point()):
            if loaded.dtype == torch.uint8 and x.is_floating_point():  # The workers would send four times the bytes.
                continue
            dtype = str(x.dtype).removeprefix("torch.")
        if not torch.allclose(loaded.to(x.dtype).reshape(x.shape), x, rtol=0, atol=0, equal_nan=True):
            continue
        item_shape = None
        if loaded.shape != x.shape:
            item_shape = tuple(x.shape[1:])
        sources.add(InputSource(index=index, item_shape=item_shape, dtype=dtype))
    return sources
