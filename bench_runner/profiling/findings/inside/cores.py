"""The cores that the script may use, and those that its other processes keep busy."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def available_cores() -> int:
    """Returns the cores that the process's affinity and its cgroup's quota leave it."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return max(1, math.ceil(min(cores, cpu_quota())))


def cpu_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """Returns the tightest quota, in cores, of the process's cgroup and of those above it."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for entry in membership.read_text().splitlines():
            _, controllers, group = entry.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            path = Path(group.lstrip("/"))
            for folder in (path, *path.parents):
                quota = min(quota, _quota_of(root / controllers / folder))
    return quota


def _quota_of(folder: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" is no number, and means no limit
            quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf


def local_ranks() -> int:
    """Returns the number of the script's ranks on this machine."""
    for variable in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(variable, "").isdigit():
            return max(1, int(os.environ[variable]))
    return 1


def cpu_time_s(pid: int) -> float | None:
    """Returns the CPU time that a process has used, or None if the system does not say."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
