"""When a GPU was busy during a trace, and on whose behalf."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch._C._autograd import DeviceType


class GpuKernel(NamedTuple):
    start_ns: int
    end_ns: int
    launcher: int  # the correlation id of the operator or the mark
    device: str

    @property
    def time_s(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


def gpu_kernels(trace: Any) -> list[GpuKernel]:
    """Returns a trace's kernels and copies."""
    kernels = []
    for event in trace.events():
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            end_ns = event.start_ns() + event.duration_ns()
            device = f"cuda:{event.device_index()}"
            kernels.append(GpuKernel(event.start_ns(), end_ns, event.linked_correlation_id(), device))
    return kernels


class GpuTimeline:
    """The host's time costs only while the GPU has nothing to do. Without kernels, that is all of it."""

    def __init__(self, kernels: Iterable[GpuKernel]) -> None:
        self._launched: dict[int, list[GpuKernel]] = defaultdict(list)
        self._starts_ns: list[int] = []  # of the busy stretches
        self._ends_ns: list[int] = []
        self._idle_before_ns: list[int] = []
        for kernel in sorted(kernels):
            self._launched[kernel.launcher].append(kernel)
            if self._ends_ns and kernel.start_ns <= self._ends_ns[-1]:
                self._ends_ns[-1] = max(self._ends_ns[-1], kernel.end_ns)
                continue
            self._idle_before_ns.append(self._idle_until_ns(kernel.start_ns))
            self._starts_ns.append(kernel.start_ns)
            self._ends_ns.append(kernel.end_ns)

    def __bool__(self) -> bool:
        return bool(self._launched)

    def launched_by(self, correlation_id: int) -> list[GpuKernel]:
        return self._launched.get(correlation_id, [])

    def idle_s(self, start_ns: int, end_ns: int) -> float:
        if not self._starts_ns:
            return (end_ns - start_ns) / 1e9
        return (self._idle_until_ns(end_ns) - self._idle_until_ns(start_ns)) / 1e9

    def _idle_until_ns(self, time_ns: int) -> int:
        """Before the first traced kernel, the GPU may still have been at the previous step's."""
        stretch = bisect.bisect_right(self._starts_ns, time_ns) - 1
        if stretch < 0:
            return 0
        return self._idle_before_ns[stretch] + max(0, time_ns - self._ends_ns[stretch])
