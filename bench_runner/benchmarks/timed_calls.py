"""The base of a benchmark whose step is one pass over several calls, each of which is timed by itself."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bench_runner.backends.program import Forward
from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.core.columns import Figures
from bench_runner.portable.outputs import holds_no_numbers, is_finite
from bench_runner.portable.shapes import size_of
from bench_runner.protocol import CallShape, Samples


class TimedCalls(Benchmark):
    """A subclass sets `forward`, and gives its calls to `set_calls`.

    Each call gets a fresh copy of its input, which is put on the device just before the clock starts.
    """

    forward: Forward

    def set_calls(self, calls: Sequence[Inputs]) -> None:
        """Takes the calls of one pass, on the host."""
        self.calls = list(calls)
        if self._setup.is_brief:
            self.calls = [max(calls, key=lambda call: self.shape_of(call, kind=0)["size"])]
        kinds: dict[tuple[tuple[int, ...], ...], int] = {}
        shapes = self.work_sizes["calls"] = [
            self.shape_of(call, kind=kinds.setdefault(tuple(tuple(x.shape) for x in call), len(kinds)))
            for call in self.calls
        ]
        self.inputs: Inputs = ()
        self.output: Any = None
        ranked = sorted(range(len(self.calls)), key=lambda index: shapes[index]["size"])
        self._largest = ranked[-1]
        # Allocators and kernels get ready on the largest call. On the CPU, a quick look can do without that.
        is_quick_look = self.config.verify.stage == "screen" and not self.device.is_asynchronous
        self.work_sizes["brief_call"] = ranked[(len(ranked) - 1) // 2] if is_quick_look else self._largest
        self._examined: set[int] = set()
        self._problem: str | None = None
        self._has_infinity = False

    def shape_of(self, inputs: Inputs, kind: int) -> CallShape:
        shapes = [tuple(x.shape) for x in inputs]
        return CallShape(size=size_of(shapes), shape=list(max(shapes, key=math.prod)), kind=kind)

    def run(self, inputs: Inputs) -> Any:
        """Makes one call."""
        return self.forward(*inputs)

    def time_call(self, index: int) -> float:
        self.inputs = ()
        self.inputs = tuple(map(self.placed_copy, self.calls[index]))
        self.device.synchronize()
        start = self.device.clock()
        self.output = None  # first, so that two outputs never count towards the peak
        self.output = self.run(self.inputs)
        self.device.synchronize()
        seconds = self.device.clock() - start
        self._examine_output(index)
        return seconds

    def sample(self, count: int) -> Samples:
        return {"step": [sum(map(self.time_call, range(len(self.calls)))) for _ in range(count)]}

    def step(self) -> None:
        self.sample(1)

    def sample_briefly(self, count: int) -> list[float]:
        return [self.time_call(self.work_sizes["brief_call"]) for _ in range(count)]

    def brief_step(self) -> None:
        self.sample_briefly(1)

    def aim_at_peak(self) -> None:
        self.work_sizes["brief_call"] = self._largest

    def release(self) -> None:
        self.output = None

    def problem(self) -> str | None:
        return self._problem

    def figures(self) -> Figures:
        return super().figures() | {"output_has_infinity": self._has_infinity and not self._problem}

    def placed_copy(self, x: Tensor) -> Tensor:
        """Returns a copy on the device, since a model may change its input."""
        placed = self.place(x)
        if placed.data_ptr() == x.data_ptr():
            return placed.clone()
        return placed

    def _examine_output(self, index: int) -> None:
        """Looks at each call's output once. That takes memory, so a step under the memory's watch must not."""
        if index in self._examined:
            return
        self._examined.add(index)
        if is_finite(self.output):
            return
        self._has_infinity = True
        if holds_no_numbers(self.output) and not self._problem:
            shapes = " and ".join(str(list(x.shape)) for x in self.calls[index])
            self._problem = f"The output holds NaN or infinity, for the call with the shape {shapes}."
