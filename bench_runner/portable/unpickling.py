"""Loads an export's pickle, and maps its tensors from the files that it shares with the programs."""

import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from bench_runner.portable.weights_file import SHARED_STORAGES, DamagedExport, SharedStorage, Span

_ALIGNMENT = 64  # of torch's own allocations, in bytes
_LEAST_MAPPED = 2**16  # bytes. A mapped tensor cannot be resized, as a small buffer may be.
_OF_THAT_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def load(file: Path, home: str, is_mapped: bool) -> Any:
    """Returns the pickled value. What it names in the package `home` is taken from this one."""
    storages = _MappedStorages(file)

    class Unpickler(pickle.Unpickler):
        persistent_load: Callable[[Any], Any]

        def find_class(self, module: str, name: str) -> Any:
            if module.startswith(home):
                module = f"{__package__}.{module.removeprefix(home)}"
            return super().find_class(module, name)

        def load(self) -> Any:
            from_archive = self.persistent_load  # which torch has set
            self.persistent_load = lambda saved_id: storages.get(saved_id, from_archive)
            return super().load()

    reader = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    try:
        return torch.load(file, weights_only=False, pickle_module=reader, mmap=is_mapped)
    finally:
        storages.forget()


class _MappedStorages:
    """The storages that one pickle keeps in other files. A write to one changes neither the file nor another load."""

    def __init__(self, file: Path) -> None:
        self._folder = file.parent
        self._shared = _shared_storages(file)
        self._files: dict[str, torch.UntypedStorage] = {}
        self._loaded: dict[str, torch.TypedStorage] = {}
        self._mapped: set[Span] = set()

    def get(self, saved_id: tuple[Any, ...], from_archive: Callable[[Any], Any]) -> Any:
        """Returns the storage that `torch.save` gave that id."""
        _, kind, key, device, _ = saved_id
        if key not in self._shared:
            return from_archive(saved_id)
        if key not in self._loaded:
            storage = torch.serialization.default_restore_location(self._read(self._shared[key]), device)
            dtype = getattr(kind, "dtype", torch.uint8)
            self._loaded[key] = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
        return self._loaded[key]

    def forget(self) -> None:
        """Lets go of the storages. The unpickler is in a reference cycle, and would keep them until it is collected."""
        self._files.clear()
        self._loaded.clear()

    def _read(self, shared: SharedStorage) -> torch.UntypedStorage:
        span = shared.span
        span.check(self._folder)
        if span.file not in self._files:
            file = self._folder / span.file
            content = torch.from_file(str(file), False, file.stat().st_size, dtype=torch.uint8, device="cpu")
            self._files[span.file] = content.untyped_storage()
        storage: torch.UntypedStorage = self._files[span.file][span.start : span.start + span.length]
        # Two tensors of equal values share a span, and a write to one must not show in the other.
        if span in self._mapped or span.start % _ALIGNMENT or span.length < _LEAST_MAPPED:
            storage = storage.clone()
        if not shared.transposed:
            self._mapped.add(span)
            return storage
        rows, columns = shared.transposed
        dtype = _OF_THAT_SIZE[span.length // (rows * columns)]
        matrix = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, (rows, columns), (columns, 1))
        return matrix.t().clone(memory_format=torch.contiguous_format).untyped_storage()


def _shared_storages(file: Path) -> dict[str, SharedStorage]:
    """Returns the storages that the archive lacks, by their keys. Raises DamagedExport if it is damaged."""
    try:
        with zipfile.ZipFile(file) as archive:
            lists = [name for name in archive.namelist() if name.endswith(f"/{SHARED_STORAGES}")]
            if not lists:
                return {}
            if archive.testzip():
                raise DamagedExport(file, "is damaged")
            listed = json.loads(archive.read(lists[0]))
    except zipfile.BadZipFile:
        raise DamagedExport(file, "is damaged") from None
    return {key: SharedStorage(Span(*span), transposed) for key, (span, transposed) in listed.items()}
