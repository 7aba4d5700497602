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
# Notes, labels and scripts, which nobody expects to be read as items.
NOTES = {"", ".txt", ".md", ".rst", ".pdf", ".html", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml"}
NOTES |= {".log", ".py", ".sh", ".ipynb", ".md5", ".sha256"}
_END_BYTES = 2**20  # of a single file, which are hashed at each of its ends
_MOST_HASHED_BYTES = 2**28
BY_TIMES = "times:"  # starts a content stamp that goes by the files' times

# A pin starts with one of these.
_PLAIN = "listing:"  # The data set has no name that starts with a dot.
_DOTTED = "listing-dotted:"  # It has some.


@dataclass(frozen=True)
class Listing:
    """The entries of a data set, as sorted relative paths."""

    files: list[str]
    broken: list[str]  # links that lead nowhere
    hidden: list[str]  # A folder's name ends in a slash.


def takes_dotted(pins: Mapping[str, str]) -> bool:
    """Returns whether an experiment's data includes names that start with a dot and are titles, not hidden files."""
    return pins.get("data.path", "").startswith(_DOTTED)


def _is_hidden(part: str, with_dotted: bool) -> bool:
    return part.startswith(".") and (not with_dotted or bool(_HIDDEN.fullmatch(part)))


def list_folder(folder: Path, with_dotted: bool) -> Listing:
    """Lists all below a folder. Links are followed, but not in circles."""
    files: list[str] = []
    broken: list[str] = []
    hidden: list[str] = []

    def walk(path: Path, prefix: str, ancestors: tuple[Path, ...]) -> None:
        with os.scandir(path) as scan:
            entries = [entry for entry in scan if not _CLUTTER.fullmatch(entry.name)]
        for entry in entries:
            name = prefix + entry.name
            if _is_hidden(entry.name, with_dotted):
                if os.path.isdir(entry):  # noqa: PTH112 (pathlib raises if access is denied)
                    name += "/"
                hidden.append(name)
            elif entry.is_symlink() and not Path(entry).exists():
                broken.append(name)
            elif not entry.is_dir():
                files.append(name)
            else:
                real_path = Path(entry).resolve()
                if real_path not in ancestors:
                    walk(Path(entry), prefix=f"{name}/", ancestors=(*ancestors, real_path))

    walk(folder, prefix="", ancestors=(folder.resolve(),))
    return Listing(files=sorted(files), broken=sorted(broken), hidden=sorted(hidden))


def members_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Returns an archive's members by their paths, with slashes where some Windows programs write backslashes."""
    return {member.filename.replace("\\", "/").removeprefix("./"): member for member in archive.infolist()}


def list_archive(members: Iterable[str], with_dotted: bool) -> Listing:
    """Lists the files among an archive's members."""
    files = []
    hidden = []
    for name in sorted(members):
        parts = name.split("/")
        is_folder = not parts[-1]
        if is_folder or any(map(_CLUTTER.fullmatch, parts)):
            continue
        if any(_is_hidden(part, with_dotted) for part in parts):
            hidden.append(name)
        else:
            files.append(name)
    return Listing(files=files, broken=[], hidden=hidden)


class Listings:
    """Lists each data set once, since a large one takes a while."""

    def __init__(self) -> None:
        self._digest = cache(_digest)

    def digest(self, path: Path) -> str:
        """Returns a data set's pin."""
        return self._digest(path, with_dotted=True)

    def check(self, plain: Tree) -> None:
        """Raises if the data set is no longer the one that the signature stands for."""
        if "data.path" not in plain["pins"]:
            return
        path = Path(plain["data"]["path"])
        if not path.exists():
            raise UsageError(f"{path} is gone. If it was moved, reproduce with data.path=NEW_PATH.")
        pin = plain["pins"]["data.path"]
        if self.digest(path) == pin:
            return
        if not takes_dotted(plain["pins"]) and self._digest(path, with_dotted=False) == pin:
            return  # Only names with a dot are new, and this experiment leaves those out.
        raise UsageError(
            f"Files in {path} were added, removed or resized since this experiment was planned. "
            f"For a new experiment on them, reproduce with data.path={path}"
        )


def content_stamp(path: Path) -> str:
    """Returns a text that changes also with an edit of the data that keeps each file's size.

    Reading a large data set would take too long, so there it goes by the files' times, which a copy changes too.
    """
    files = [path]
    if path.is_dir():
        files = [path / name for name in list_folder(path, with_dotted=True).files]
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) > _MOST_HASHED_BYTES:
        times = [stat.st_mtime_ns for stat in stats]
        return BY_TIMES + hashlib.sha256(repr(times).encode()).hexdigest()[:16]
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):  # Whoever reads it will say so.
            digest.update(file.read_bytes())
    return "sha256:" + digest.hexdigest()[:16]


def _digest(path: Path, with_dotted: bool) -> str:
    """Returns a digest of each file's name and size."""
    digest = hashlib.sha256()
    prefix = _PLAIN
    try:
        describe = _describe_folder if path.is_dir() else _describe_file
        for name, description in describe(path, with_dotted):
            digest.update(description)
            if "/." in f"/{name}":
                prefix = _DOTTED
    except OSError as error:
        raise UsageError(f"data.path: cannot read {error.filename or path}: {error.strerror}.") from None
    except zipfile.BadZipFile as error:
        raise UsageError(f"data.path: {path} is a damaged zip archive. ({error})") from None
    return prefix + digest.hexdigest()


def _describe_folder(path: Path, with_dotted: bool) -> Iterator[tuple[str, bytes]]:
    """Yields each file's name, with the bytes that stand for it in the digest."""
    listing = list_folder(path, with_dotted)
    if listing.broken and not listing.files:
        link = path / listing.broken[0]
        raise UsageError(f"data.path: every file is a link that leads nowhere, such as {link} to {link.readlink()}.")
    if not listing.files:
        raise UsageError(f"data.path: {path} holds no files. `bench-runner sample-data DIR` writes examples.")
    for name in listing.files:
        size = (path / name).stat().st_size
        yield name, os.fsencode(f"{name}\0{size}\0")


def _describe_file(path: Path, with_dotted: bool) -> Iterator[tuple[str, bytes]]:
    """Yields each member of a zip archive, as for a folder. Any other file gives its size and its two ends."""
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        if head.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                members = members_of(archive)
            for name in list_archive(members, with_dotted).files:
                yield name, f"{name}\0{members[name].file_size}\0{members[name].CRC}\0".encode()
        else:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _END_BYTES))
            yield "", str(size).encode() + head + file.read()
