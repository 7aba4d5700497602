"""This process's resident memory, read so that it follows what is in use and not what malloc keeps for later."""

import ctypes
import gc
import os
import platform
import re
from pathlib import Path

_PEAK_SWITCH = Path("/proc/self/clear_refs")
_RESET_PEAK = "5"  # what to write there
# glibc's numbers for mallopt's options.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 2**16


def can_be_watched() -> bool:
    """Returns whether this system lets the other functions here work."""
    return platform.libc_ver()[0] == "glibc" and os.access(_PEAK_SWITCH, os.W_OK)


def return_freed_blocks() -> None:
    """From now on a large block goes back to the system as it is freed. That is slow, so time nothing after it."""
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, _LARGE_BYTES)


def settled_bytes() -> int:
    """Returns the resident memory, after giving all that is free back to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def restart_peak() -> None:
    """Makes `peak_bytes` count from what is in use now."""
    settled_bytes()
    _PEAK_SWITCH.write_text(_RESET_PEAK)


def peak_bytes() -> int:
    """Returns the most resident memory since `restart_peak`, or since the process began."""
    return _status_bytes("VmHWM")


def _status_bytes(key: str) -> int:
    status = Path("/proc/self/status").read_text()
    kibibytes = re.findall(rf"{key}:\s*(\d+) kB", status)[0]
    return 1024 * int(kibibytes)
