"""Reads and writes the store's versioned JSON."""

import io
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import BenchError
from bench_runner.store import fast_json

FORMAT = 1
_ABANDONED_AFTER_S = 3600


class DamagedFile(BenchError):
    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(f"{path} {reason}.")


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


def read_json(path: Path | str, required: tuple[str, ...]) -> dict[str, Any]:
    try:
        with io.FileIO(path) as file:
            content = fast_json.loads(file.readall())
    except OSError as error:
        raise DamagedFile(path, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise DamagedFile(path, "is damaged or cut short") from None
    return check_format(path, content, required)


def read_ahead(paths: Iterable[str]) -> None:
    """Has the disk fetch files all at once, which takes a fraction of the time that it does one by one."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def check_format(path: Path | str, content: Any, required: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DamagedFile(path, "is not a bench-runner file")
    if content["format"] > FORMAT:
        raise DamagedFile(path, f"has format {content['format']}, so it needs a newer bench-runner")
    if missing := [key for key in required if key not in content]:
        raise DamagedFile(path, f"is damaged: it has no {missing[0]}")
    return content


def names_in(folder: Path, prefix: str = "") -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.startswith(prefix) and name[0] != ".")  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
