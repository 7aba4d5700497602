"""A snapshot: the user's source files as they were, in one zip file that is named by its contents."""

import hashlib
import json
import os
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.core.atomic import replacing
from bench_runner.store.json_files import FORMAT, DamagedFile, check_format
from bench_runner.store.snapshots.source_files import SourceFiles

_MANIFEST = "manifest.json"
_FILES = "files"  # the archive's folder, below which each file has its absolute path
_MANIFEST_FIELDS = ("files", "left_out", "watched", "checkouts")


@dataclass(frozen=True)
class Snapshot:
    """A snapshot's zip file, and what its manifest says."""

    path: Path
    files: dict[str, str]  # the hash of each file that it holds, by its absolute path
    left_out: dict[str, list[str]]  # for each folder that it covers, the entries that it does not hold
    watched: dict[str, list[int]]  # the size and time of those that look like weights or compiled code
    checkouts: dict[str, dict[str, Any]]  # the git columns of each checkout

    @property
    def id(self) -> str:
        return self.path.stem

    @classmethod
    def save(cls, folder: Path, sources: SourceFiles, checkouts: dict[str, dict[str, Any]]) -> "Snapshot":
        """Writes a snapshot, unless the same one is there. Only those who could read all its files can read it."""
        fields: dict[str, Any] = {
            "files": {name: hashlib.sha256(data).hexdigest() for name, data in sources.contents.items()},
            "left_out": sources.left_out,
            "watched": sources.watched,
            "checkouts": checkouts,
        }
        manifest = json.dumps({"format": FORMAT, **fields}, sort_keys=True)
        path = folder / f"{hashlib.sha256(manifest.encode()).hexdigest()[:12]}.zip"
        with suppress(OSError):
            os.utime(path)  # `prune` spares a recent one, which a starting sweep may not have named yet.
        if not zipfile.is_zipfile(path):
            with replacing(path) as temporary:
                temporary.touch(sources.mode)
                with zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
                    archive.writestr(_MANIFEST, manifest)
                    for name, data in sources.contents.items():
                        archive.writestr(_FILES + name, data)
        return cls(path, **fields)

    @classmethod
    def load(cls, folder: Path, snapshot_id: str) -> "Snapshot":
        """Reads a snapshot's manifest. Raises DamagedFile if it is missing or damaged."""
        path = folder / f"{snapshot_id}.zip"
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = check_format(path, json.loads(archive.read(_MANIFEST)), _MANIFEST_FIELDS)
        except (OSError, zipfile.BadZipFile, KeyError, ValueError):
            raise DamagedFile(path, "is missing or damaged, so the code cannot be run as it was") from None
        snapshot = cls(path, **{field: manifest[field] for field in _MANIFEST_FIELDS})
        snapshot._check_paths()
        return snapshot

    def _check_paths(self) -> None:
        """Raises for a path that would lead out of the folder that the snapshot is unpacked in."""
        paths = [*self.files, *self.left_out]
        paths += [f"{folder}/{name}" for folder, names in self.left_out.items() for name in names]
        if any(not path.startswith("/") or re.search(r"/\.\.(/|$)", path) for path in paths):
            raise DamagedFile(self.path, "is damaged: it names a file by a relative path")

    def read_files(self) -> dict[str, bytes]:
        """Returns the content of each file, by its absolute path."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                return {name: archive.read(_FILES + name) for name in self.files}
        except Exception:  # zipfile lets through whatever its decompressor raises.
            raise DamagedFile(self.path, "is damaged, so the code cannot be run as it was") from None

    def extract(self, top: Path) -> None:
        """Writes each file to its own absolute path below `top`."""
        for name, data in self.read_files().items():
            target = top / name.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
