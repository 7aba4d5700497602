"""How much more of the host's memory can be taken before it swaps, or the kernel kills a program."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from bench_runner.store import scheduler

_RESERVE_SHARE = 0.05
_LEAST_RESERVE_BYTES = 2**27
_MOST_RESERVE_BYTES = 2**32
_CGROUPS = Path("/sys/fs/cgroup")
# The file with a cgroup's limit, by its controllers as /proc/self/cgroup has them: none in version 2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def room_bytes(taken_bytes: int = 0) -> int:
    """Returns the free memory of the machine, container or job, whichever has least, less a reserve.

    It is negative once the reserve is touched. `taken_bytes` counts against a SLURM job's memory.
    """
    machine = psutil.virtual_memory()
    rooms = [machine.available - _reserve(machine.total)]
    for limit, stat_file in _cgroups():
        if limit < machine.total:
            rooms.append(limit - _unreclaimable(stat_file) - _reserve(limit))
    job_limit = scheduler.job_memory_bytes()
    if job_limit:
        rooms.append(job_limit - taken_bytes - _reserve(job_limit))
    return min(rooms)


def _reserve(total_bytes: int) -> int:
    return min(_MOST_RESERVE_BYTES, max(_LEAST_RESERVE_BYTES, int(_RESERVE_SHARE * total_bytes)))


@cache
def _cgroups() -> list[tuple[int, Path]]:
    """Returns the limits of a container or a job, each with the file that says what it holds."""
    limits = []
    for folder, limit_file in _own_cgroups():
        with suppress(OSError, ValueError):  # It has no such file, or no limit.
            limit = int((folder / limit_file).read_text())
            limits.append((limit, folder / "memory.stat"))
    return limits


def _own_cgroups() -> Iterator[tuple[Path, str]]:
    """Yields the folder of this process's memory cgroup and of each above it, with the name of its limit's file."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in _LIMIT_FILES:
                continue
            cgroup = Path(path.lstrip("/"))
            for folder in (cgroup, *cgroup.parents):
                yield _CGROUPS / controllers / folder, _LIMIT_FILES[controllers]


def _unreclaimable(stat_file: Path) -> int:
    """Returns the bytes that a cgroup holds, without cached files, which the kernel drops when it needs room."""
    sizes = dict(line.split() for line in stat_file.read_text().splitlines())
    is_version_2 = "anon" in sizes
    names = ("anon", "shmem") if is_version_2 else ("total_rss", "total_shmem")
    return sum(int(sizes.get(name, 0)) for name in names)


def tree_bytes(pid: int) -> int:
    """Returns what a process and all that it started hold, counting what they share once."""
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                sizes = process.memory_full_info()
                total += getattr(sizes, "pss", sizes.uss)
    return total
