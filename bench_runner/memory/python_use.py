"""Watches the memory that a step takes from NumPy and Python, which torch's allocator does not see."""

import sys
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import bench_runner

_PACKAGE_FOLDER = str(Path(bench_runner.__file__).parent)


def python_use(step: Callable[[], object], sees_calls: bool) -> tuple[int, bool]:
    """Takes one step, and returns the peak of NumPy's and Python's memory, and whether the model uses NumPy.

    It does if it passes tensors to NumPy or takes them from it, which is watched only with `sees_calls`.
    """
    uses_numpy = False

    def on_call(frame: FrameType, event: str, function: Any) -> None:
        nonlocal uses_numpy
        if event == "c_call" and function.__name__ in ("numpy", "from_numpy"):
            uses_numpy |= not frame.f_code.co_filename.startswith(_PACKAGE_FOLDER)

    tracemalloc.start()
    if sees_calls:
        sys.setprofile(on_call)
    try:
        step()
        return tracemalloc.get_traced_memory()[1], uses_numpy
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
