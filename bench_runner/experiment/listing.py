"""Lists a data set's files. The listing is what enters the signature, so no item is read for it."""

import hashlib
import os
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.experiment.tree import Tree

_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "__pycache__")
_END_BYTES = 2**20


def is_clutter(name: str) -> bool:
    """What an operating system or an archiver leaves among the data."""
    return any(part.startswith(".") or part in _CLUTTER for part in name.split("/"))


def files_in(folder: Path) -> list[str]:
    """Relative paths, sorted. Links are followed, but not in circles."""
    return sorted(_walk(folder, "", (folder.resolve(),)))


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not is_clutter(entry.name)]
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
        elif (real := Path(entry.path).resolve()) not in above:
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*above, real))


def members_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """By sorted name. Some Windows programs write backslashes."""
    named = {member.filename.replace("\\", "/").removeprefix("./"): member for member in archive.infolist()}
    return {name: named[name] for name in sorted(named) if not name.endswith("/") and not is_clutter(name)}


class Listings:
    """Lists each data set once, since a large one takes a while."""

    def __init__(self) -> None:
        self.digest = cache(_digest)

    def check(self, config: Tree) -> None:
        """Raises if the data set is no longer the one that the signature stands for."""
        if "data.path" not in config["pins"]:
            return
        path = Path(config["data"]["path"])
        if not path.exists():
            raise UsageError(f"{path} is gone. If it was moved, reproduce with data.path=NEW_PATH.")
        if self.digest(path) != config["pins"]["data.path"]:
            raise UsageError(
                f"Files in {path} were added, removed or resized since this experiment was planned. "
                f"For a new experiment on them, reproduce with data.path={path}"
            )


def _digest(path: Path) -> str:
    """Of each file's name and size. A single file that is no zip archive gives its size and its two ends."""
    digest = hashlib.sha256()
    try:
        for part in _describe(path):
            digest.update(part)
    except OSError as error:
        raise UsageError(f"data.path: cannot read {error.filename or path}: {error.strerror}.") from None
    except zipfile.BadZipFile as error:
        raise UsageError(f"data.path: {path} is a damaged zip archive. ({error})") from None
    return "listing:" + digest.hexdigest()


def _describe(path: Path) -> Iterator[bytes]:
    if path.is_dir():
        if not (names := files_in(path)):
            raise UsageError(f"data.path: {path} holds no files. `bench-runner sample-data DIR` writes examples.")
        yield from (os.fsencode(f"{name}\0{(path / name).stat().st_size}\0") for name in names)
        return
    with path.open("rb") as file:
        if (head := file.read(_END_BYTES)).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                yield from (
                    f"{name}\0{one.file_size}\0{one.CRC}\0".encode() for name, one in members_of(archive).items()
                )
            return
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _END_BYTES))
        yield from (str(size).encode(), head, file.read())
