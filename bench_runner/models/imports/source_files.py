"""Hashes the source files that make up a model, so that a rerun can say which of them changed."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_INSTALLED = {"site-packages", "dist-packages"}


def defining_modules(module: nn.Module) -> set[str]:
    """The modules that define the model's classes. torch's own are covered by its version."""
    names = {cls.__module__ for layer in module.modules() for cls in type(layer).__mro__}
    return {name for name in names if name.partition(".")[0] not in ("torch", "builtins", "abc", "typing", "__main__")}


def hash_sources(defining: Iterable[str], imported: Iterable[str]) -> dict[str, str]:
    """The hash of each module's file, by name: for all of `defining`, and for the user's modules among `imported`."""
    hashes = {}
    defining = set(defining)
    for name in sorted({*defining, *imported}):
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or not Path(file).is_file():
            continue
        if name in defining or is_user_file(name, Path(file)):
            hashes[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12]
    return hashes


@contextmanager
def recording_imports() -> Iterator[list[str]]:
    """Yields a list, which on exit gets the names of the modules that were imported meanwhile.

    They follow a mark in `sys.modules`. Looking at all the others would have a forked worker copy their pages.
    """
    imported: list[str] = []
    mark = f"{__name__}_{id(imported)}"
    sys.modules[mark] = ModuleType(mark)
    try:
        yield imported
        imported += takewhile(lambda name: name != mark, reversed(sys.modules))
    finally:
        del sys.modules[mark]


@contextmanager
def newly_imported_sources(hashes: dict[str, str]) -> Iterator[None]:
    """Adds the hashes of the user's modules that are imported meanwhile."""
    with recording_imports() as imported:
        yield
    hashes.update(hash_sources((), imported))


def is_user_file(name: str, file: Path) -> bool:
    """Whether a file, of the module `name`, is the user's: not installed, and not Python's, torch's or ours."""
    return not (
        _INSTALLED & set(file.parts)
        or file.is_relative_to(_STANDARD_LIBRARY)
        or name.partition(".")[0] in ("bench_runner", "torch", "_remote_module_non_scriptable")
    )


@contextmanager
def recording_opened_files() -> Iterator[dict[str, tuple[int, int]]]:
    """Yields a mapping, which on exit gets the size and time of each data file of the user's that Python has read."""
    files: dict[str, tuple[int, int]] = {}
    opened: list[str] = []
    is_listening = True

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if not is_listening or event != "open":
            return
        path = arguments[0]
        if not isinstance(path, int) and not arguments[2] & _WRITE_FLAGS:
            opened.append(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100

    sys.addaudithook(on_audit_event)  # which cannot be removed
    try:
        yield files
    finally:
        is_listening = False
    for file in map(Path, sorted(set(opened))):
        is_data = file.suffix not in (".py", ".pyc") and file.parts[1] not in ("proc", "sys", "dev")
        if is_data and is_user_file("", file) and file.is_file():
            status = file.stat()
            files[str(file)] = (status.st_size, status.st_mtime_ns)
