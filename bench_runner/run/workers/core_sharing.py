"""Finds out whether other programs took the cores that workers were timed on. Only Linux tells."""

import os
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench_runner.protocol import CoreLoad

_LEAST_S = 0.09  # The kernel counts CPU time in hundredths of a second,
_ROUNDING_S = 0.035  # and each of the counters that are added up here is rounded.
_LOOK_S = 0.05
_BUSY_CORES = 0.25
_LONG_WAIT = 0.1  # as a share of the time


@dataclass(frozen=True)
class _Reading:
    """The kernel's counters of CPU time at one moment."""

    at: float
    busy_s: float  # of the usable cores, for whatever program
    own_s: float  # of the workers and the supervisor
    waited_s: dict[str, float]  # how long each thread of ours has been ready to run without a core

    @classmethod
    def take(cls, pids: Collection[int | None], cores: Collection[int]) -> "_Reading":
        own_s = 0.0
        waited_s = {}
        for process in _with_descendants(pids):
            with suppress(psutil.Error, OSError):
                own_s += sum(process.cpu_times()[:4])  # with that of its children that have ended
                for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                    with suppress(OSError):
                        waited_s[file.parent.name] = int(file.read_text().split()[1]) / 1e9
        # Not psutil's list, which loses a core's number if a lower one is offline.
        names = {f"cpu{core}" for core in cores}
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        ticks = sum(int(count) for name, *counts in lines if name in names for count in counts[:3])
        return cls(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), own_s + time.process_time(), waited_s)


def _with_descendants(pids: Collection[int | None]) -> list[psutil.Process]:
    processes = []
    for pid in filter(None, pids):
        with suppress(psutil.Error):  # It has died, or is a rank on another node.
            process = psutil.Process(pid)
            processes += [process, *process.children(recursive=True)]
    return processes


class CoreSharing:
    """Adds up what other programs took of the cores between each `begin` and `end`."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        self._seconds = self._others_s = self._waited_s = 0.0

    def begin(self, pids: Collection[int | None]) -> None:
        if self._cores:
            self._before = _Reading.take(pids, self._cores)

    def end(self, pids: Collection[int | None]) -> None:
        if not self._cores or time.monotonic() - self._before.at < _ROUNDING_S:
            return
        before = self._before
        after = _Reading.take(pids, self._cores)
        self._seconds += after.at - before.at
        self._others_s += (after.busy_s - before.busy_s) - (after.own_s - before.own_s)
        self._waited_s += sum(total - before.waited_s.get(thread, 0) for thread, total in after.waited_s.items())

    @property
    def is_shared(self) -> bool | None:
        """Whether other programs left no core free, or made our threads wait. None if too little time has passed."""
        if self._seconds < _LEAST_S:
            return None
        had_to_wait = self._waited_s > _LONG_WAIT * self._seconds
        harmless_cores = 0 if had_to_wait else len(self._cores) - 1
        return self._others_s > harmless_cores * self._seconds + max(_ROUNDING_S, _BUSY_CORES * self._seconds)


def load_now() -> CoreLoad | None:
    """The load of other programs on the usable cores. Call it while no worker runs. None with only one core."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    allowed = os.sched_getaffinity(0)
    if len(allowed) == 1:
        return None
    percents = psutil.cpu_percent(_LOOK_S, percpu=True)
    shares = {core: percent / 100 for core, percent in enumerate(percents) if core in allowed}
    busiest_core = max(shares, key=shares.__getitem__, default=0)
    return CoreLoad(free_cores=len(allowed) - sum(shares.values()), busiest_core=busiest_core)
