"""The fork server's watch over the host's memory. It ends a worker before the kernel has to choose a victim."""

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from bench_runner.devices import host_memory
from bench_runner.run.workers.process_tree import kill_group
from bench_runner.store import scheduler

SHOW_STACK = signal.SIGUSR2
_FASTEST_BYTES_PER_S = 20 * 2**30  # at which fresh pages get filled
_SOONEST_S, _DUMP_S = 0.01, 0.01
_LEAST_TO_BLAME_BYTES = 2**28


class HostGuard:
    def __init__(self) -> None:
        self.stopped: dict[int, int] = {}  # by process id, the bytes that it held
        self._own_bytes = psutil.Process().memory_info().rss  # A forked worker starts with these, and shares them.

    def look(self, workers: Collection[int]) -> float:
        """Returns the seconds until it must look again."""
        taken = self._own_bytes + sum(map(self._grown, workers)) if scheduler.own_memory_bytes() else 0
        room = host_memory.room_bytes(taken)
        if room < 0 and not self.stopped:
            size, pid = max((host_memory.tree_bytes(pid), pid) for pid in workers)
            if size > _LEAST_TO_BLAME_BYTES:
                self._stop(pid, size)
        return max(_SOONEST_S, abs(room) / _FASTEST_BYTES_PER_S)

    def _grown(self, pid: int) -> int:
        """Quick to read, and without a loader's workers."""
        with suppress(psutil.Error):
            return max(0, psutil.Process(pid).memory_info().rss - self._own_bytes)
        return 0

    def _stop(self, pid: int, size: int) -> None:
        self.stopped[pid] = size
        with suppress(ProcessLookupError):
            os.kill(pid, SHOW_STACK)
            time.sleep(_DUMP_S)
        kill_group(pid)
