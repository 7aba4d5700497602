"""Which cores a paired worker's threads run on. Linux alone lets a program choose.

Two cores of a virtual machine can differ twofold for seconds, and a process tends to stay on its core.
"""

import os
from contextlib import suppress

import psutil

from bench_runner.devices.threads import usable_cores


class Seats:
    def __init__(self) -> None:
        self._allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self.count = usable_cores()
        self._helpers: list[int] = []

    def hold(self, threads: int) -> None:
        """From now on each of its busiest threads keeps a core that no other of them has.

        Where cores are short, the kernel would put two on one. Each then spins away a whole time slice at every
        operator, and a step of 4 ms takes 1.6 s.
        """
        others = [thread for thread in psutil.Process().threads() if thread.id != os.getpid()]
        others.sort(key=lambda thread: -thread.user_time - thread.system_time)
        self._helpers = [thread.id for thread in others[: threads - 1]]

    def move_to(self, core: int | None) -> None:
        """Moves the main thread. Unless it is held, the kernel may move it on."""
        if core not in self._allowed:
            return
        with suppress(OSError):  # A thread may have ended, or the job have lost a core.
            os.sched_setaffinity(0, {core})
            for helper, own in zip(self._helpers, sorted(self._allowed - {core}), strict=False):
                os.sched_setaffinity(helper, {own})
            if not self._helpers:
                os.sched_setaffinity(0, self._allowed)

    @property
    def core(self) -> int | None:
        """The main thread's."""
        return psutil.Process().cpu_num() if self._allowed else None
