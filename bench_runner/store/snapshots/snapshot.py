"""A snapshot: the user's source files as they were, in one zip file that is named by its contents."""

import hashlib
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.core.atomic import replacing
from bench_runner.store.json_files import FORMAT, DamagedFile, check_format

_MANIFEST = "manifest.json"
_FILES = "files"


@dataclass(frozen=True)
class Snapshot:
    path: Path
    files: dict[str, str]  # the hash of each file that it holds, by its absolute path
    left_out: dict[str, list[str]]  # for each folder that it covers, the entries that it does not hold
    watched: dict[str, list[int]]  # the size and time of those that look like weights or compiled code
    checkouts: dict[str, dict[str, Any]]  # the git columns of each checkout

    @property
    def id(self) -> str:
        return self.path.stem

    @classmethod
    def save(cls, folder: Path, contents: Mapping[str, bytes], mode: int, **described: Any) -> "Snapshot":
        """Nobody can read it whom `mode` does not allow."""
        fields = {"files": {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}, **described}
        manifest = json.dumps({"format": FORMAT, **fields}, sort_keys=True)
        path = folder / f"{hashlib.sha256(manifest.encode()).hexdigest()[:12]}.zip"
        if not zipfile.is_zipfile(path):
            with replacing(path) as temporary:
                temporary.touch(mode)
                with zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
                    archive.writestr(_MANIFEST, manifest)
                    for name, data in contents.items():
                        archive.writestr(_FILES + name, data)
        return cls(path, **fields)

    @classmethod
    def load(cls, folder: Path, snapshot_id: str) -> "Snapshot":
        path, fields = folder / f"{snapshot_id}.zip", ("files", "left_out", "watched", "checkouts")
        try:
            with zipfile.ZipFile(path) as archive:
                content = check_format(path, json.loads(archive.read(_MANIFEST)), fields)
        except (OSError, zipfile.BadZipFile, KeyError, ValueError):
            raise DamagedFile(path, "is missing or damaged, so the code cannot be run as it was") from None
        snapshot = cls(path, *(content[field] for field in fields))
        names = [*snapshot.files, *snapshot.left_out]
        names += [f"{parent}/{name}" for parent, listed in snapshot.left_out.items() for name in listed]
        if any(not name.startswith("/") or re.search(r"/\.\.(/|$)", name) for name in names):
            raise DamagedFile(path, "is damaged: it names a file by a relative path")
        return snapshot

    def extract(self, top: Path) -> None:
        """Writes each file to its own absolute path below `top`."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                contents = {name: archive.read(_FILES + name) for name in self.files}
        except Exception:  # zipfile lets through whatever its decompressor raises.
            raise DamagedFile(self.path, "is damaged, so the code cannot be run as it was") from None
        for name, data in contents.items():
            target = top / name.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
