"""Targets, which name a function of the user's as `file.py:name` or `package.module:name`.

Some keys take a saved file in place of one.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_SAVED_SUFFIXES = (".pt", ".pth", ".pt2", ".ts", ".jit", ".torchscript", ".safetensors", ".npy", ".npz")
_DOTTED_NAME = re.compile(r"([^\W\d]\w*\.)+[^\W\d]\w*")


def is_saved_file(value: str) -> bool:
    """Returns whether a value names saved tensors or a saved program, and not a function such as `net.py:Net.jit`."""
    return value.lower().endswith(_SAVED_SUFFIXES) and not re.search(r"(\.py|^[\w.]+):", value)


def names_code(value: str) -> bool:
    """Returns whether a value is a target."""
    return ":" in value and not is_saved_file(value)


def with_colon(value: str) -> str:
    """Returns `package.module.name` as `package.module:name`, so that both have one signature."""
    if not _DOTTED_NAME.fullmatch(value) or value.endswith(".py") or is_saved_file(value):
        return value
    module, _, name = value.rpartition(".")
    return f"{module}:{name}"


def split_target(target: str) -> tuple[Path | None, str, str]:
    """Returns a target's file (None if it names a module), its file or module as written, and its name."""
    location, _, name = target.rpartition(":")
    if names_code(target) and (location.endswith(".py") or os.sep in location):
        return Path(location), location, name
    return None, location, name


def checkout_of(path: Path) -> Path | None:
    """Returns the top folder of the git checkout that a path lies in."""
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)


def checkouts_of(paths: Iterable[Path]) -> set[Path]:
    """Returns the top folders of all git checkouts that these paths lie in."""
    checkouts = {checkout_of(path) for path in paths}
    return {checkout for checkout in checkouts if checkout}
