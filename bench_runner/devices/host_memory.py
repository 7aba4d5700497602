"""How much more of the host's memory can be taken before it swaps, or the kernel kills a program."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from bench_runner.store import scheduler

_RESERVE_SHARE, _LEAST_RESERVE_BYTES, _MOST_RESERVE_BYTES = 0.05, 2**27, 2**32
_CGROUPS = Path("/sys/fs/cgroup")


def room_bytes(taken_bytes: int = 0) -> int:
    """Less a reserve. Negative once that is touched. `taken_bytes` counts against a SLURM job's memory."""
    machine = psutil.virtual_memory()
    bounds = [(machine.total, machine.available)]
    bounds += [(limit, limit - _unreclaimable(stat)) for limit, stat in _cgroups() if limit < machine.total]
    if of_the_job := scheduler.own_memory_bytes():
        bounds.append((of_the_job, of_the_job - taken_bytes))
    return min(free - _reserve(total) for total, free in bounds)


def _reserve(total_bytes: int) -> int:
    return min(_MOST_RESERVE_BYTES, max(_LEAST_RESERVE_BYTES, int(_RESERVE_SHARE * total_bytes)))


@cache
def _cgroups() -> list[tuple[int, Path]]:
    """The limits of a container or a job, each with the file that says what it holds."""
    found = []
    for folder, name in _own_cgroups():
        with suppress(OSError, ValueError):  # It has no such file, or no limit.
            found.append((int((folder / name).read_text()), folder / "memory.stat"))
    return found


def _own_cgroups() -> Iterator[tuple[Path, str]]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                own = Path(path.lstrip("/"))
                yield from ((_CGROUPS / controllers / folder, name) for folder in (own, *own.parents))


def _unreclaimable(stat: Path) -> int:
    """Cached files are left out, since the kernel drops them when it needs room."""
    sizes = dict(map(str.split, stat.read_text().splitlines()))
    return sum(
        int(sizes.get(name, 0)) for name in (("anon", "shmem") if "anon" in sizes else ("total_rss", "total_shmem"))
    )


def tree_bytes(pid: int) -> int:
    """What a process and all that it started hold, counting what they share once."""
    total = 0
    with suppress(psutil.Error):
        for process in (top := psutil.Process(pid), *top.children(recursive=True)):
            with suppress(psutil.Error):
                sizes = process.memory_full_info()
                total += getattr(sizes, "pss", sizes.uss)
    return total
