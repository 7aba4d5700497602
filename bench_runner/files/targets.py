"""Targets, which name a function of the user's as `file.py:name` or `package.module:name`."""

import os
from pathlib import Path


def split_target(target: str) -> tuple[Path | None, str, str]:
    """A target's file (None if it names a module), its file or module as written, and its name."""
    location, _, name = target.rpartition(":")
    is_file = location.endswith(".py") or os.sep in location
    return (Path(location) if is_file else None), location, name


def checkout_of(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)
