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
_SLACK_BYTES = 2**27  # for the profiler's events and late imports
_THREAD_BYTES = 2**24  # for each thread's stack and buffers
_SHARE_OF_THE_ROOM = 0.97
_FOR_TOOLS_BYTES = 2**31  # such as a compiler


def be_killed_first() -> None:
    """Asks the kernel to kill this process before any other, if it runs out of memory all the same."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def cap_loosely(limit_bytes: int, threads: int) -> None:
    """Caps the process well above a limit on its tensors, with room for loading, compiling and what malloc keeps."""
    _cap(2 * limit_bytes + _FOR_TOOLS_BYTES + threads * _THREAD_BYTES)


def cap_tightly(more_bytes: int, threads: int) -> None:
    """Caps the process at `more_bytes` above what it holds now.

    Freed blocks then go back to the system. That is slow, so time nothing after it.
    """
    if resident.can_be_watched():
        resident.return_freed_blocks()
        _cap(max(0, more_bytes) + _SLACK_BYTES + threads * _THREAD_BYTES)


def cap_at_room(threads: int) -> None:
    """Caps the process just short of where the fork server would end it, since a failed allocation can say more."""
    room = int(_SHARE_OF_THE_ROOM * room_bytes(psutil.Process().memory_info().rss))
    _cap(max(room, _SLACK_BYTES) + threads * _THREAD_BYTES)


def lift_cap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, _UNCAPPED)


def _cap(more_bytes: int) -> None:
    """Lowers the cap, and never raises it. Other systems than Linux do not count mapped memory against it."""
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap = psutil.Process().memory_info().data + more_bytes
        if cap < 2**63 and (soft == resource.RLIM_INFINITY or cap < soft):
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _peak_bytes() -> int:
    if resident.can_be_watched():
        return resident.peak_bytes()
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def restart_peak() -> int:
    """Returns the resident peak so far, and starts a new one where the system allows that."""
    peak = _peak_bytes()
    if resident.can_be_watched():
        resident.restart_peak()
    return peak


def host_columns(has_loader: bool, set_up_peak_bytes: int) -> Figures:
    """Returns the columns on the host's memory. `set_up_peak_bytes` is from `restart_peak`, if that was called."""
    loader_bytes = _children_bytes() if has_loader else 0
    recent_peak_bytes = _peak_bytes()
    peak_bytes = max(recent_peak_bytes, set_up_peak_bytes)
    return {
        "resident_memory_bytes": peak_bytes,
        "loader_memory_bytes": loader_bytes or None,
        "host_memory_bytes": peak_bytes + loader_bytes,
        "process_memory_bytes": recent_peak_bytes + loader_bytes,
    }


def _children_bytes() -> int:
    """Returns what the child processes hold that they share with no other."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total
