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
_SOONEST_S = 0.01
_DUMP_S = 0.01  # for a worker to write its stack to its log
_LEAST_TO_BLAME_BYTES = 2**28


class HostGuard:
    """Ends the largest worker when the host's memory runs short."""

    def __init__(self) -> None:
        self.stopped: dict[int, int] = {}  # by process id, the bytes that it held
        self._server_bytes = psutil.Process().memory_info().rss  # A forked worker starts with these, and shares them.

    def look(self, workers: Collection[int]) -> float:
        """Checks the memory once, and returns the seconds until the next check is due."""
        taken = 0
        if scheduler.job_memory_bytes():
            taken = self._server_bytes + sum(map(self._grown_bytes, workers))
        room = host_memory.room_bytes(taken)
        if room < 0 and not self.stopped:
            size, pid = max((host_memory.tree_bytes(pid), pid) for pid in workers)
            if size > _LEAST_TO_BLAME_BYTES:
                self._stop(pid, size)
        return max(_SOONEST_S, abs(room) / _FASTEST_BYTES_PER_S)

    def _grown_bytes(self, pid: int) -> int:
        """What a worker holds beyond the server's memory. It is quick to read, and leaves out a loader's workers."""
        with suppress(psutil.Error):
            return max(0, psutil.Process(pid).memory_info().rss - self._server_bytes)
        return 0

    def _stop(self, pid: int, size: int) -> None:
        self.stopped[pid] = size
        with suppress(ProcessLookupError):
            os.kill(pid, SHOW_STACK)
            time.sleep(_DUMP_S)
        kill_group(pid)
