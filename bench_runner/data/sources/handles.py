"""Opens a file once in each process. Workers that shared a handle would move each other's position."""

import os
from collections.abc import Callable
from typing import Any

_handles: dict[tuple[int, str], Any] = {}


def process_handle(path: str, open_file: Callable[[str], Any]) -> Any:
    """This process's handle of the file, which `open_file` opens on first use."""
    key = (os.getpid(), path)
    if key not in _handles:
        _handles[key] = open_file(path)
    return _handles[key]
