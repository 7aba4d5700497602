"""Reads and writes the store's JSON files, each of which states its format."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic_core

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import BenchError

FORMAT = 1


class DamagedFile(BenchError):
    """A file of the store cannot be used. Most readers note it and go on."""

    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(f"{path} {reason}.")


def write_json(path: Path, content: dict[str, Any], exclusive: bool = False) -> None:
    """Writes the file whole or not at all. If `exclusive`, it must not exist yet."""
    text = json.dumps({"format": FORMAT, **content}, allow_nan=False)
    with replacing(path, exclusive) as temporary, temporary.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # On NFS, a full disk may show only here.


def read_json(path: Path | str, required: tuple[str, ...]) -> dict[str, Any]:
    """The file's content, which has the `required` keys. Raises `DamagedFile` for anything else."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = _parse(file.read())
    except OSError as error:
        raise DamagedFile(path, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise DamagedFile(path, "is damaged or cut short") from None
    return check_format(path, content, required)


def _parse(data: bytes) -> Any:
    """Uses pydantic's parser, since a large store's `collect` spends much of its time here."""
    try:
        return pydantic_core.from_json(data)
    except ValueError:  # It refuses the lone surrogates that stand for a file name which is not UTF-8.
        return json.loads(data)


def check_format(path: Path | str, content: Any, required: tuple[str, ...]) -> dict[str, Any]:
    """Returns a file's parsed content, if this release can read its format and it has the `required` keys."""
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DamagedFile(path, "is not a bench-runner file")
    if content["format"] > FORMAT:
        raise DamagedFile(path, f"has format {content['format']}, so it needs a newer bench-runner")
    for key in required:
        if key not in content:
            raise DamagedFile(path, f"is damaged: it has no {key}")
    return content


def names_in(folder: Path, prefix: str = "") -> list[str]:
    """The sorted names in a folder, which need not exist. Hidden files, such as temporary ones, are left out."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if name.startswith(prefix) and not name.startswith("."))
