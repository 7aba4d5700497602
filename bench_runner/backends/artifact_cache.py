"""Keeps what was exported or quantized on the machine's own disk, for the job's other processes and experiments."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.models.state import bytes_of, held_tensors

_ABOUT = "about.json"
_MOST_OF_DISK = 0.25  # of the space that the cache could take
_IN_USE_S = 600


def name_for(*things: object) -> str:
    """Returns a short name that differs wherever the things' `repr` does."""
    return hashlib.sha256(repr(things).encode()).hexdigest()[:16]


def digest_of_weights(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in held_tensors(module).items():
        digest.update(f"{name} {tensor.dtype} {tensor.is_nested or tensor.shape}".encode())
        if not tensor.is_meta:
            digest.update(bytes_of(tensor))
    return digest.hexdigest()


@dataclass(frozen=True)
class CachedArtifact:
    """One entry of the cache: a folder of files, and what its maker noted."""

    folder: Path
    seconds: float  # that making it took, whoever made it
    maker: str  # the `user` of the cache that made it
    facts: dict[str, Any]


class ArtifactCache:
    """Folders by name, which several processes may make and read at once."""

    def __init__(self, folder: Path, user: str) -> None:
        """`user` is the same for all processes of one measurement."""
        self.folder = folder
        self.user = user
        self.spent_s = 0.0  # on making entries, in this process

    def find(self, name: str) -> CachedArtifact | None:
        with suppress(FileNotFoundError):
            about = json.loads((self.folder / name / _ABOUT).read_text())
            os.utime(self.folder / name)
            return CachedArtifact(self.folder / name, **about)
        return None

    def get(self, name: str, make: Callable[[Path], dict[str, Any] | None]) -> CachedArtifact:
        """Returns the entry. If it is not there yet, `make` fills a folder, and returns facts to keep with it."""
        entry = self.find(name)
        if entry:
            return entry
        self.folder.mkdir(parents=True, exist_ok=True)
        self._make_room()
        start = time.perf_counter()
        spent_before_s = self.spent_s  # `make` may make other entries, whose time must not count twice.
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        try:
            facts = make(folder) or {}
            about = {"seconds": time.perf_counter() - start, "maker": self.user, "facts": facts}
            (folder / _ABOUT).write_text(json.dumps(about))
            with suppress(OSError):  # Another rank was quicker.
                folder.rename(self.folder / name)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            self.spent_s = spent_before_s + time.perf_counter() - start
        return self.get(name, make)

    def discard(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def _make_room(self) -> None:
        """Drops what has gone unused for longest. It is made again if it is needed."""
        with suppress(FileNotFoundError):
            used = {entry: entry.stat().st_mtime for entry in self.folder.iterdir() if (entry / _ABOUT).exists()}
            sizes = {entry: sum(file.stat().st_size for file in entry.iterdir()) for entry in used}
            allowed = _MOST_OF_DISK * (shutil.disk_usage(self.folder).free + sum(sizes.values()))
            for entry in sorted(used, key=used.__getitem__):
                if sum(sizes.values()) > allowed and time.time() - used[entry] > _IN_USE_S:
                    self.discard(entry.name)
                    del sizes[entry]
