"""Watches the memory that a step takes from NumPy and Python, which torch's allocator does not see."""

import sys
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import bench_runner

_OURS = str(Path(bench_runner.__file__).parent)


def python_use(step: Callable[[], object], sees_calls: bool) -> tuple[int, bool]:
    """Takes one step, and returns their peak, and whether the model passed tensors to NumPy or took them from it."""
    uses_numpy = False

    def see(frame: FrameType, event: str, function: Any) -> None:
        nonlocal uses_numpy
        if event == "c_call" and function.__name__ in ("numpy", "from_numpy"):
            uses_numpy |= not frame.f_code.co_filename.startswith(_OURS)

    tracemalloc.start()
    sys.setprofile(see if sees_calls else None)
    try:
        step()
        return tracemalloc.get_traced_memory()[1], uses_numpy
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
