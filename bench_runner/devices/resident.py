"""This process's resident memory, read so that it follows what is in use and not what malloc keeps for later."""

import ctypes
import gc
import os
import platform
import re
from pathlib import Path

_PEAK_SWITCH = Path("/proc/self/clear_refs")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2**16


def can_be_watched() -> bool:
    return platform.libc_ver()[0] == "glibc" and os.access(_PEAK_SWITCH, os.W_OK)


def return_freed_blocks() -> None:
    """From now on a large block goes back to the system as it is freed. That is slow, so time nothing after it."""
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, _LARGE_BYTES)


def settled_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def restart_peak() -> None:
    settled_bytes()
    _PEAK_SWITCH.write_text("5")


def peak_bytes() -> int:
    return _status("VmHWM")


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
