"""A worker's own use of the host's memory: what it holds, and a cap at which an allocation fails."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from bench_runner.core.columns import Figures
from bench_runner.devices import resident
from bench_runner.devices.host_memory import room_bytes

_UNCAPPED = resource.getrlimit(resource.RLIMIT_DATA)
# For the profiler's events, late imports, and each thread's stack and buffers.
_SLACK_BYTES, _THREAD_BYTES = 2**27, 2**24
_OF_THE_ROOM = 0.97
_FOR_TOOLS_BYTES = 2**31  # such as a compiler


def be_killed_first() -> None:
    """If the kernel runs out of memory all the same."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def cap_loosely(limit_bytes: int, threads: int) -> None:
    """With room for loading, for compiling and for what malloc keeps, since the limit is one on tensors."""
    _cap(2 * limit_bytes + _FOR_TOOLS_BYTES + threads * _THREAD_BYTES)


def cap_tightly(more_bytes: int, threads: int) -> None:
    """Freed blocks then go back to the system. That is slow, so time nothing after it."""
    if resident.can_be_watched():
        resident.return_freed_blocks()
        _cap(max(0, more_bytes) + _SLACK_BYTES + threads * _THREAD_BYTES)


def cap_at_room(threads: int) -> None:
    """Short of where the fork server would end it, since a failed allocation can say more."""
    room = int(_OF_THE_ROOM * room_bytes(psutil.Process().memory_info().rss))
    _cap(max(room, _SLACK_BYTES) + threads * _THREAD_BYTES)


def lift_cap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, _UNCAPPED)


def _cap(more_bytes: int) -> None:
    """It only ever lowers the cap. Other systems than Linux do not count mapped memory against it."""
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap = psutil.Process().memory_info().data + more_bytes
        if cap < (2**63 if soft == resource.RLIM_INFINITY else soft):
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _peak_bytes() -> int:
    if resident.can_be_watched():
        return resident.peak_bytes()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def restart_peak() -> int:
    """Returns the resident peak so far."""
    peak = _peak_bytes()
    if resident.can_be_watched():
        resident.restart_peak()
    return peak


def host_columns(has_loader: bool, set_up_peak_bytes: int) -> Figures:
    """`set_up_peak_bytes` is what `restart_peak` returned, if it was called."""
    workers = 0
    for child in psutil.Process().children(recursive=True) if has_loader else ():
        with suppress(psutil.Error):
            workers += child.memory_full_info().uss
    recent = _peak_bytes()
    peak = max(recent, set_up_peak_bytes)
    return {
        "resident_memory_bytes": peak,
        "loader_memory_bytes": workers or None,
        "host_memory_bytes": peak + workers,
        "process_memory_bytes": recent + workers,
    }
