"""Which cores a paired worker's threads run on. Linux alone lets a program choose.

Two cores of a virtual machine can differ twofold for seconds, and a process tends to stay on its core.
"""

import os
from contextlib import suppress

import psutil
import torch

from bench_runner.devices.threads import usable_cores
from bench_runner.protocol import CoreLoad

_PARALLEL_ELEMENTS = 2**17  # so many that torch shares them out among its threads
_MAIN_THREAD = 0  # as sched_setaffinity names the calling thread


class CpuAffinity:
    """Moves this worker's threads among the cores that it may use."""

    def __init__(self) -> None:
        self.count = usable_cores()
        self.load: CoreLoad | None = None
        self._allowed: set[int] = set()
        if hasattr(os, "sched_getaffinity"):
            self._allowed = os.sched_getaffinity(0)
        self._pinned_threads: list[int] = []  # beside the main thread

    def pin_if_short_of_cores(self, threads: int) -> None:
        """Pins each of the worker's busiest threads to a core of its own, if other programs leave too few free.

        The kernel would put two on one. Each then spins away a whole time slice at every operator.
        """
        if self.load is None:
            return
        is_short = threads > max(1, self.load["free_cores"] + 0.5)
        if not is_short or threads > len(self._allowed):
            return
        for thread_id in (_MAIN_THREAD, *self._pinned_threads):
            with suppress(OSError):
                os.sched_setaffinity(thread_id, self._allowed)
        torch.ones(_PARALLEL_ELEMENTS)  # which starts its threads, if nothing has
        others = [thread for thread in psutil.Process().threads() if thread.id != os.getpid()]
        others.sort(key=lambda thread: (thread.user_time + thread.system_time, thread.id), reverse=True)
        self._pinned_threads = [thread.id for thread in others[: threads - 1]]
        self.move_to(self.load["busiest_core"])  # Only the main thread's waits can be allowed for.

    def move_to(self, core: int | None) -> None:
        """Moves the main thread to a core. Unless the threads are pinned, the kernel may move it on."""
        if core not in self._allowed:
            return
        before = os.sched_getaffinity(_MAIN_THREAD)  # which the model's own code may have narrowed
        if core not in before and not self._pinned_threads:
            return
        with suppress(OSError):  # A thread may have ended, or the job have lost a core.
            os.sched_setaffinity(_MAIN_THREAD, {core})
            for thread_id, other_core in zip(self._pinned_threads, sorted(self._allowed - {core}), strict=False):
                os.sched_setaffinity(thread_id, {other_core})
            if not self._pinned_threads:
                os.sched_setaffinity(_MAIN_THREAD, before)

    @property
    def core(self) -> int | None:
        """The core that the main thread is on, if the system tells."""
        if not self._allowed:
            return None
        return psutil.Process().cpu_num()
