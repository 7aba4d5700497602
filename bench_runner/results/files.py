"""Writes files that appear whole or not at all, and reads the store's versioned JSON."""

import io
import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bench_runner.errors import BenchError
from bench_runner.results import fast_json

FORMAT = 1
_ABANDONED_AFTER_S = 3600


class DamagedFile(BenchError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} {reason}.")


class CannotWrite(BenchError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.")


@contextmanager
def replacing(path: Path, exclusive: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which then becomes `path`. If `exclusive`, that must not exist yet."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if exclusive:
            _link(temporary, path)
        else:
            temporary.replace(path)
    except OSError as error:
        if exclusive and isinstance(error, FileExistsError):
            raise
        raise CannotWrite(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _link(temporary: Path, path: Path) -> None:
    try:
        path.hardlink_to(temporary)
    except OSError as error:
        if temporary.stat().st_nlink > 1:  # If NFS loses its reply, the second try fails on the link that it made.
            return
        if isinstance(error, FileExistsError):
            raise
        path.touch(exist_ok=False)  # Without hard links, the file is empty for an instant.
        temporary.replace(path)


def remove_abandoned(folder: Path) -> None:
    """The temporary files of writers that were killed."""
    for path in folder.glob(".*.parquet.*.tmp"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()


def write_json(path: Path, content: dict[str, Any], exclusive: bool = False) -> None:
    text = json.dumps({"format": FORMAT, **content}, allow_nan=False)
    with replacing(path, exclusive) as temporary, temporary.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # On NFS, a full disk may show only here.


def read_json(path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        with path.open("rb", buffering=0) as file:
            content = fast_json.loads(file.readall())
    except OSError as error:
        raise DamagedFile(path, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise DamagedFile(path, "is damaged or cut short") from None
    return check_format(path, content, required)


def read_ahead(paths: Iterable[str]) -> None:
    """Has the disk fetch files all at once, which takes a fraction of the time that it does one by one."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with suppress(OSError), io.FileIO(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def check_format(path: Path, content: Any, required: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DamagedFile(path, "is not a bench-runner file")
    if content["format"] > FORMAT:
        raise DamagedFile(path, f"has format {content['format']}, so it needs a newer bench-runner")
    if missing := [key for key in required if key not in content]:
        raise DamagedFile(path, f"is damaged: it has no {missing[0]}")
    return content


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
