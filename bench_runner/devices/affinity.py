"""Which cores a paired worker's threads run on. Linux alone lets a program choose.

Two cores of a virtual machine can differ twofold for seconds, and a process tends to stay on its core.
"""

import os
from contextlib import suppress

import psutil
import torch

from bench_runner.devices.threads import usable_cores
from bench_runner.protocol import CoreLoad

_PARALLEL = 2**17  # elements, which torch shares out among its threads


class CpuAffinity:
    def __init__(self) -> None:
        self._allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self.count = usable_cores()
        self.load: CoreLoad | None = None
        self._helpers: list[int] = []

    def hold_if_short(self, threads: int) -> None:
        """If other programs leave too few cores, each of its busiest threads keeps one that no other of them has.

        The kernel would put two on one. Each then spins away a whole time slice at every operator.
        """
        if self.load is None or not max(1, self.load["free_cores"] + 0.5) < threads <= len(self._allowed):
            return
        for thread in (0, *self._helpers):
            with suppress(OSError):
                os.sched_setaffinity(thread, self._allowed)
        torch.ones(_PARALLEL)  # which starts its threads, if nothing has
        others = [thread for thread in psutil.Process().threads() if thread.id != os.getpid()]
        others.sort(key=lambda thread: (thread.user_time + thread.system_time, thread.id), reverse=True)
        self._helpers = [thread.id for thread in others[: threads - 1]]
        self.move_to(self.load["busiest_core"])  # Only the main thread's waits can be allowed for.

    def move_to(self, core: int | None) -> None:
        """Moves the main thread. Unless it is held, the kernel may move it on."""
        if core not in self._allowed:
            return
        before = os.sched_getaffinity(0)  # which the model's own code may have narrowed
        if core not in before and not self._helpers:
            return
        with suppress(OSError):  # A thread may have ended, or the job have lost a core.
            os.sched_setaffinity(0, {core})
            for helper, own in zip(self._helpers, sorted(self._allowed - {core}), strict=False):
                os.sched_setaffinity(helper, {own})
            if not self._helpers:
                os.sched_setaffinity(0, before)

    @property
    def core(self) -> int | None:
        """The main thread's."""
        return psutil.Process().cpu_num() if self._allowed else None
