"""Hashes large files once."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path


class Digests:
    def __init__(self, cache_dir: Path | None = None) -> None:
        """`cache_dir` remembers hashes between commands, once the folder that it lies in exists."""
        self._cache_dir = cache_dir
        self._known: dict[str, str] = {}

    def of(self, path: Path) -> str:
        info = path.stat()
        # With the change time, which unlike the modification time cannot be set back by `cp -p`.
        key = hashlib.sha256(repr((str(path), info.st_size, info.st_mtime_ns, info.st_ctime_ns)).encode()).hexdigest()
        if key not in self._known:
            self._known[key] = self._recall(key) or _hash(path)
        return self._known[key]

    def _recall(self, key: str) -> str | None:
        with suppress(OSError):
            if self._cache_dir and len(digest := (self._cache_dir / key).read_text()) == len("sha256:") + 64:
                return digest
        return None

    def save(self) -> None:
        with suppress(OSError):
            for key, digest in self._known.items():
                if self._cache_dir and not self._recall(key):
                    self._cache_dir.mkdir(exist_ok=True)
                    (self._cache_dir / key).write_text(digest)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


@cache
def digests_for(output_dir: str) -> Digests:
    return Digests(Path(output_dir, ".digests"))
