"""Has glibc keep the memory that a step frees. Otherwise the next step may fault each of its pages in again."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
KEPT_BYTES = 2**30
LARGEST_KEPT_BLOCK_BYTES = 2**25  # the most that glibc takes


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    if has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK_BYTES)
