"""Targets, which name a function of the user's as `file.py:name` or `package.module:name`.

Some keys take a saved file in place of one.
"""

import os
import re
from pathlib import Path

_SAVED = (".pt", ".pth", ".pt2", ".ts", ".jit", ".torchscript", ".safetensors", ".npy", ".npz")
_DOTTED = re.compile(r"([^\W\d]\w*\.)+[^\W\d]\w*")


def is_saved_file(value: str) -> bool:
    return value.lower().endswith(_SAVED) and not re.search(r"(\.py|^[\w.]+):", value)


def names_code(value: str) -> bool:
    return ":" in value and not is_saved_file(value)


def with_colon(value: str) -> str:
    """`package.module.name` as `package.module:name`, so that both have one signature."""
    is_dotted = _DOTTED.fullmatch(value) and not value.endswith(".py") and not is_saved_file(value)
    return ":".join(value.rsplit(".", 1)) if is_dotted else value


def split_target(target: str) -> tuple[Path | None, str, str]:
    """A target's file (None if it names a module), its file or module as written, and its name."""
    location, _, name = target.rpartition(":")
    is_file = names_code(target) and (location.endswith(".py") or os.sep in location)
    return (Path(location) if is_file else None), location, name


def checkout_of(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)
