"""The peak memory of one step of a benchmark, as a worker measures it."""

import gc
from collections.abc import Callable

from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.core.columns import Figures
from bench_runner.devices.device import MemoryWatch
from bench_runner.memory.breakdown import breakdown_columns
from bench_runner.memory.owners import Owners
from bench_runner.memory.recording import allocations_of
from bench_runner.models.module_marks import marked_modules
from bench_runner.protocol import Allocations, Peak


class WatchedStep:
    """One step under the allocator's watch. `take` runs it, and `describe` reads the watch once that has ended."""

    def __init__(self, benchmark: Benchmark, watch: MemoryWatch) -> None:
        self._benchmark = benchmark
        self._watch = watch
        self._device = benchmark.device.torch_device

    def take(self, sample: Callable[[int], list[float]], steps_so_far: int) -> list[float]:
        """Lets the program settle, takes the watched step, and returns its time. `sample` takes that many steps."""
        benchmark = self._benchmark
        settling = max(0, benchmark.mode.spec.settling_steps - steps_so_far)
        # A replayed CUDA graph allocates nothing, so the steps that record it must be watched too.
        unwatched = 0 if benchmark.mode.replays_graphs else settling
        sample(unwatched)
        benchmark.release()
        gc.collect()
        self._owners = Owners(benchmark.given_tensors, self._device)
        self._blocks_before = self._owners.blocks()
        with marked_modules(benchmark.eager_module), self._owners.marking_gradients():
            self._watch.begin_step()
            return sample(1 + settling - unwatched)

    def describe(self) -> tuple[Figures, Allocations]:
        """Returns the memory's columns, and the allocations behind them."""
        benchmark = self._benchmark
        unseen_bytes = benchmark.unseen_bytes
        columns = _memory_columns(self._watch, "allocator") | benchmark.memory_figures()
        columns["peak_memory_bytes"] += unseen_bytes
        columns["unseen_memory_bytes"] = unseen_bytes or None
        weight_bytes = benchmark.facts.get("model_bytes", 0) - unseen_bytes
        blocks_after = self._owners.blocks()
        allocations = allocations_of(self._watch, self._device, self._blocks_before, blocks_after, weight_bytes)
        allocations["held"]["weights"] += unseen_bytes
        self._watch.events = ()
        columns |= breakdown_columns(allocations, columns["peak_memory_bytes"], benchmark.eager_module)
        return columns, allocations


def peak_from_outside(watch: MemoryWatch, method: str, figures: Figures, saves_allocations: bool) -> Peak:
    """Returns the peak of a program with an allocator of its own, which cannot be broken down."""
    peak = Peak(columns=_memory_columns(watch, method) | figures, seconds=[])
    if watch.peak_bytes is None:
        return peak
    peak["columns"]["memory_parts"] = {"runtime": watch.peak_bytes}
    if saves_allocations:
        peak["allocations"] = Allocations(held={"runtime": watch.peak_bytes}, blocks=[], calls=[])
    return peak


def _memory_columns(watch: MemoryWatch, method: str) -> Figures:
    peak = watch.peak_bytes
    before = watch.before_step_bytes
    return {
        "peak_memory_bytes": peak,
        "step_memory_bytes": None if peak is None or before is None else peak - before,
        "reserved_memory_bytes": watch.reserved_bytes,
        "context_memory_bytes": watch.context_bytes,
        "memory_method": None if peak is None else method,
    }
