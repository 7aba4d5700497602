"""The CPU as a device."""

import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.autograd.profiler import profile, record_function

from bench_runner.config.precision import Precision
from bench_runner.core.columns import Figures
from bench_runner.devices import resident
from bench_runner.devices.device import STEP_BEGINS, Device, MemoryWatch
from bench_runner.portable.switches import set_tf32
from bench_runner.status import Unsupported


class Cpu(Device):
    """The CPU, whose work is done when a call returns."""

    torch_device = torch.device("cpu")
    outside_method = "resident"

    def synchronize(self) -> None:
        pass

    def mark(self) -> float:
        return self.clock()

    def between(self, start: float, end: float) -> float:
        return end - start

    def set_up(self, precision: Precision, cudnn_benchmark: bool) -> None:
        if precision.tf32:
            raise Unsupported("TF32 needs an NVIDIA GPU. On a CPU it would only measure fp32 again.")
        set_tf32(precision.tf32)

    @contextmanager
    def watch_memory(self) -> Iterator[MemoryWatch]:
        """Sums the profiler's allocation events, which is exact where the resident set is not.

        The profiler misses the free of a block older than itself, so it has to see the model built.
        """

        def begin_step() -> None:
            torch._C._autograd._enable_record_function(True)
            with record_function(STEP_BEGINS):
                pass

        watch = MemoryWatch(begin_step)
        with profile(profile_memory=True, use_kineto=True) as profiler, _without_operators():
            yield watch
        assert profiler.kineto_results is not None
        watch.events = profiler.kineto_results.experimental_event_tree()
        events = [event for event in profiler.kineto_results.events() if event.name() in ("[memory]", STEP_BEGINS)]
        held_bytes = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            if event.name() == STEP_BEGINS:
                watch.before_step_bytes = held_bytes
                watch.peak_bytes = held_bytes
            else:
                held_bytes += event.nbytes()
                if watch.peak_bytes is not None:
                    watch.peak_bytes = max(watch.peak_bytes, held_bytes)

    def watch_from_outside(self, step: Callable[[], object], drop: Callable[[], None]) -> MemoryWatch:
        watch = super().watch_from_outside(step, drop)
        if resident.can_be_watched():
            resident.return_freed_blocks()
            resident.restart_peak()
            step()
            peak = resident.peak_bytes()
            drop()
            watch.peak_bytes = max(0, peak - resident.settled_bytes())
        return watch

    def describe(self) -> Figures:
        return {"device": "cpu", "device_name": cpu_name()}


@contextmanager
def _without_operators() -> Iterator[None]:
    """Keeps the profiler from recording operators. It still records allocations.

    The operators of building and compiling would swell the resident set.
    """
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


def cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
