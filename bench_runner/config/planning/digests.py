"""Hashes large files once."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

_DIGEST_LENGTH = len("sha256:") + 64


class Digests:
    """The hashes of files, remembered for as long as a file's size and times stay the same."""

    def __init__(self, cache_dir: Path | None = None) -> None:
        """`cache_dir` remembers hashes between commands, once the folder that it lies in exists."""
        self._cache_dir = cache_dir
        self._known: dict[str, str] = {}

    def of(self, path: Path) -> str:
        """Returns a file's digest, as `sha256:` and 64 hex digits."""
        stat = path.stat()
        # With the change time, which unlike the modification time cannot be set back by `cp -p`.
        file_state = (str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        key = hashlib.sha256(repr(file_state).encode()).hexdigest()
        if key not in self._known:
            self._known[key] = self._read_cached(key) or _hash(path)
        return self._known[key]

    def _read_cached(self, key: str) -> str | None:
        if self._cache_dir is None:
            return None
        with suppress(OSError):
            digest = (self._cache_dir / key).read_text()
            if len(digest) == _DIGEST_LENGTH:  # and not half written
                return digest
        return None

    def save(self) -> None:
        """Writes the new digests into the cache folder, if it can be written."""
        if self._cache_dir is None:
            return
        with suppress(OSError):
            for key, digest in self._known.items():
                if not self._read_cached(key):
                    self._cache_dir.mkdir(exist_ok=True)
                    (self._cache_dir / key).write_text(digest)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


@cache
def digests_for(output_dir: str) -> Digests:
    """Returns the digests that a store remembers. The whole process shares them."""
    return Digests(Path(output_dir, ".digests"))
