"""Lists a data set's files. The listing is what enters the signature, so no item is read for it."""

import hashlib
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

# What an operating system, an archiver or a tool leaves among the data.
_CLUTTER = re.compile(
    r"__MACOSX|Thumbs\.db|desktop\.ini|@eaDir|__pycache__|\._.*|\.Trash.*"
    r"|\.(DS_Store|AppleDouble|Spotlight-V100|fseventsd|TemporaryItems|git|hg|svn|dvc|cache|ipynb_checkpoints)",
    re.DOTALL,
)
_HIDDEN = re.compile(r"\.([A-Za-z~#]\S*|\.)?")  # and not a title, such as "...Baby One More Time" or ".38 Special"
_END_BYTES, _MOST_HASHED_BYTES = 2**20, 2**28
BY_TIMES = "times:"

# A pin of the first kind stands for a data set without any name that starts with a dot, and one of the second has some.
_PLAIN, _DOTTED = "listing:", "listing-dotted:"


@dataclass(frozen=True)
class Listing:
    """Relative paths, sorted."""

    files: list[str]
    broken: list[str]  # links that lead nowhere
    hidden: list[str]  # A folder's name ends in a slash.


def takes_dotted(pins: Mapping[str, str]) -> bool:
    return pins.get("data.path", "").startswith(_DOTTED)


def _is_hidden(part: str, with_dotted: bool) -> bool:
    return part.startswith(".") and (not with_dotted or bool(_HIDDEN.fullmatch(part)))


def list_folder(folder: Path, with_dotted: bool) -> Listing:
    """Links are followed, but not in circles."""
    found = Listing([], [], [])

    def walk(path: Path, prefix: str, above: tuple[Path, ...]) -> None:
        with os.scandir(path) as listing:
            entries = [entry for entry in listing if not _CLUTTER.fullmatch(entry.name)]
        for entry in entries:
            name = prefix + entry.name
            if _is_hidden(entry.name, with_dotted):
                found.hidden.append(name + "/" * os.path.isdir(entry))  # noqa: PTH112 (pathlib raises if access is denied)
            elif entry.is_symlink() and not Path(entry).exists():
                found.broken.append(name)
            elif not entry.is_dir():
                found.files.append(name)
            elif (real := Path(entry).resolve()) not in above:
                walk(Path(entry), f"{name}/", (*above, real))

    walk(folder, "", (folder.resolve(),))
    return Listing(sorted(found.files), sorted(found.broken), sorted(found.hidden))


def members_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Some Windows programs write backslashes."""
    return {member.filename.replace("\\", "/").removeprefix("./"): member for member in archive.infolist()}


def list_archive(members: Iterable[str], with_dotted: bool) -> Listing:
    found = Listing([], [], [])
    for name in sorted(members):
        parts = name.split("/")
        if parts[-1] and not any(map(_CLUTTER.fullmatch, parts)):
            (found.hidden if any(_is_hidden(part, with_dotted) for part in parts) else found.files).append(name)
    return found


class Listings:
    """Lists each data set once, since a large one takes a while."""

    def __init__(self) -> None:
        self._digest = cache(_digest)

    def digest(self, path: Path) -> str:
        return self._digest(path, True)

    def check(self, plain: Tree) -> None:
        """Raises if the data set is no longer the one that the signature stands for."""
        if "data.path" not in plain["pins"]:
            return
        path = Path(plain["data"]["path"])
        if not path.exists():
            raise UsageError(f"{path} is gone. If it was moved, reproduce with data.path=NEW_PATH.")
        pin = plain["pins"]["data.path"]
        if self.digest(path) != pin and (takes_dotted(plain["pins"]) or self._digest(path, False) != pin):
            raise UsageError(
                f"Files in {path} were added, removed or resized since this experiment was planned. "
                f"For a new experiment on them, reproduce with data.path={path}"
            )


def content_stamp(path: Path) -> str:
    """Changes with an edit that keeps each file's size. Reading a large data set would take too long, so there it
    goes by the files' times, which a copy changes too."""
    files = [path / name for name in list_folder(path, True).files] if path.is_dir() else [path]
    stats, digest = [file.stat() for file in files], hashlib.sha256()
    if sum(stat.st_size for stat in stats) > _MOST_HASHED_BYTES:
        return BY_TIMES + hashlib.sha256(repr([stat.st_mtime_ns for stat in stats]).encode()).hexdigest()[:16]
    for file in files:
        with suppress(OSError):  # Whoever reads it will say so.
            digest.update(file.read_bytes())
    return "sha256:" + digest.hexdigest()[:16]


def _digest(path: Path, with_dotted: bool) -> str:
    """Of each file's name and size. A single file that is no zip archive gives its size and its two ends."""
    digest, kind = hashlib.sha256(), _PLAIN
    try:
        for name, part in _describe(path, with_dotted):
            digest.update(part)
            kind = _DOTTED if "/." in f"/{name}" else kind
    except OSError as error:
        raise UsageError(f"data.path: cannot read {error.filename or path}: {error.strerror}.") from None
    except zipfile.BadZipFile as error:
        raise UsageError(f"data.path: {path} is a damaged zip archive. ({error})") from None
    return kind + digest.hexdigest()


def _describe(path: Path, with_dotted: bool) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        listing = list_folder(path, with_dotted)
        if listing.broken and not listing.files:
            link = path / listing.broken[0]
            raise UsageError(
                f"data.path: every file is a link that leads nowhere, such as {link} to {link.readlink()}."
            )
        if not listing.files:
            raise UsageError(f"data.path: {path} holds no files. `bench-runner sample-data DIR` writes examples.")
        yield from ((name, os.fsencode(f"{name}\0{(path / name).stat().st_size}\0")) for name in listing.files)
        return
    with path.open("rb") as file:
        if (head := file.read(_END_BYTES)).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                members = members_of(archive)
            for name in list_archive(members, with_dotted).files:
                yield name, f"{name}\0{members[name].file_size}\0{members[name].CRC}\0".encode()
            return
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _END_BYTES))
        yield "", str(size).encode() + head + file.read()
