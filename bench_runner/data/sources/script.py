"""`data=script`: the data set of a script's own DataLoader, whose batches are made as the script makes them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, get_worker_info

from bench_runner.config.recording_file import LoaderFacts, dataset_path, read_loader_facts
from bench_runner.data.items import Stream, Wanted
from bench_runner.data.sources.custom import IndexedDataset
from bench_runner.data.sources.spec import ScriptData
from bench_runner.portable.arguments import tensors_within


class SavedLoader:
    """What a DataLoader was made of."""

    def __init__(self, file: Path, facts: LoaderFacts) -> None:
        self.dataset, self._collate, self._init_worker = torch.load(file, weights_only=False)
        self._inputs = facts.inputs
        self._pid = os.getpid()

    def enter_worker(self) -> None:
        """Does in each new worker what the script's loader would."""
        worker = get_worker_info()
        if worker is None or self._pid == os.getpid():
            return
        self._pid = os.getpid()
        object.__setattr__(worker, "dataset", self.dataset)
        if self._init_worker:
            self._init_worker(worker.id)

    def collate(self, items: list[Any]) -> list[Tensor]:
        """Returns the module's inputs, and then the batch's other tensors."""
        tensors = tensors_within(self._collate(items))
        inputs = []
        for source in self._inputs:
            x = tensors[source.index]
            if source.item_shape is not None:
                x = x.reshape(len(x), *source.item_shape)
            if source.dtype:
                x = x.to(getattr(torch, source.dtype))
            inputs.append(x)
        taken = {source.index for source in self._inputs}
        return [*inputs, *(x for index, x in enumerate(tensors) if index not in taken)]


class ScriptItems(IndexedDataset):
    """A data set that reads whole batches does so while they are collated."""

    def __init__(self, saved: SavedLoader) -> None:
        super().__init__(saved.dataset)
        self._saved = saved
        self.read_batch = _batch_reader_of(saved.dataset)

    def read(self, index: int) -> Any:
        self._saved.enter_worker()
        if self.read_batch:
            return index
        return super().read(index)

    def collate(self, items: list[Any]) -> list[Tensor]:
        if self.read_batch:
            items = self.read_batch(items)
        return self._saved.collate(items)


class ScriptStream(Stream):
    def __init__(self, saved: SavedLoader) -> None:
        self._saved = saved

    def __len__(self) -> int:
        return len(self._saved.dataset)

    def __iter__(self) -> Iterator[Any]:
        self._saved.enter_worker()
        return iter(self._saved.dataset)

    def collate(self, items: list[Any]) -> list[Tensor]:
        return self._saved.collate(items)


def _batch_reader_of(dataset: Any) -> Callable[[list[int]], Any] | None:
    inner = dataset
    while isinstance(inner, Subset):  # Its own `__getitems__` only passes the call on.
        inner = inner.dataset
    if not getattr(inner, "__getitems__", None):
        return None
    reader: Callable[[list[int]], Any] = dataset.__getitems__
    return reader


def source_of(saved: SavedLoader) -> ScriptItems | ScriptStream:
    if isinstance(saved.dataset, IterableDataset):
        return ScriptStream(saved)
    return ScriptItems(saved)


def build(config: ScriptData, wanted: Wanted) -> ScriptItems | ScriptStream:
    path = Path(config.recording)
    facts = read_loader_facts(path)
    source = source_of(SavedLoader(dataset_path(path, facts), facts))
    if isinstance(source, ScriptItems) and source.read_batch:
        wanted.warn("The data set reads whole batches, so collate_s includes the reading.")
    return source
