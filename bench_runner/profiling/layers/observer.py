"""The part of `profile` that looks at layers, inside the script."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from bench_runner.portable.outermost import ModuleCall
from bench_runner.profiling.inside.observer import Observer
from bench_runner.profiling.layers import compiled, tracing
from bench_runner.profiling.layers.attribution import attribute
from bench_runner.profiling.layers.costs import InspectedStep, Observed, Runtime
from bench_runner.profiling.layers.inspection import Inspection
from bench_runner.profiling.layers.overhead import Overhead, measure_overhead
from bench_runner.profiling.layers.sampling import Schedule, Signature, Signatures, sign
from bench_runner.scripts.place import Place

_SCRIPTS_PROFILER = "the script runs torch's profiler itself"
_LIBRARY_SETTINGS = ("OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "CUDA_", "NVIDIA_")


@dataclass
class _Step:
    index: int
    inspection: Inspection
    compilations: int  # before the step
    signature: Signature = field(default_factory=dict)  # of the calls that were traced


class LayerObserver(Observer):
    """Traces a few steps, spread over the run. They are analysed only when the script is over.

    The first step is traced too, since it may be the only one. A fault here costs the layers, and nothing else.
    """

    def __init__(self) -> None:
        self._patches = ExitStack()
        self._scripts_profiler = tracing.ScriptsProfiler(self._make_way, self._patches)
        self._schedule = Schedule()
        self._signatures = Signatures()
        self._seen: set[tuple[str, bool]] = set()  # each module, with and without gradients
        self._has_compiled_module = False
        self._current: _Step | None = None
        self._finished: list[_Step] = []
        self._overhead: Overhead | None = None
        self._runtime: Runtime | None = None
        self._obstacle: str | None = None
        os.register_at_fork(before=self._before_fork)

    def on_call(self, call: ModuleCall, name: str, place: Place) -> None:
        use = (name, torch.is_grad_enabled())
        if use not in self._seen:
            self._seen.add(use)
            self._schedule.note_new_module()
            self._has_compiled_module |= any(compiled.is_compiled(module) for module in call.module.modules())
        self._signatures.note_call(call, name)

    def wants_inspection(self, steps: int, elapsed_s: float) -> bool:
        self._signatures.begin_step()
        if self._current is not None:  # Its trace waits for a GPU, and would slow this step too.
            return self._current.inspection.is_this_threads()
        if self._scripts_profiler.is_active or tracing.is_traced():
            self._obstacle = _SCRIPTS_PROFILER
            return False
        if self._signatures.steps == 1:
            return not compiled.may_compile()
        return self._schedule.takes_step(steps, elapsed_s)

    def begin_inspection(self) -> None:
        if self._current is None:
            self._current = _Step(self._signatures.steps - 1, Inspection(), compiled.compilations())

    def inspect_call(self, call: ModuleCall, name: str, proceed: Callable[[], Any]) -> Any:
        step = self._current
        layer = None
        if step is not None:
            with self._guarded():
                layer = step.inspection.prepare_call(call.module, name, self._is_one_layer(call))
        if step is None or layer is None:
            return proceed()
        sign(step.signature, call, name)
        return step.inspection.call(layer, proceed)

    def end_inspection(self) -> None:
        with self._guarded():
            if self._current is not None:
                self._current.inspection.close()
                if not self._current.inspection.has_queued_kernels():
                    self._finish(self._current)

    def detach(self) -> None:
        """Undoes the patches in a forked child. A trace that it has inherited stays paused."""
        if self._current is not None:
            self._current.inspection.close()
            self._current = None
        self._patches.close()

    def result(self) -> Any:
        inspected = []
        with self._guarded():
            if self._current is not None:
                self._current.inspection.close()
                if not self._finished:
                    self._current.inspection.interrupt()
                self._current.inspection.wait_for_kernels()  # The script is over.
                self._finish(self._current)
        self._patches.close()
        self._signatures.end()
        for step in self._finished:
            with self._guarded():
                inspected.append(self._analyse(step))
        steps = self._signatures.steps
        return asdict(Observed(runtime=self._runtime, steps=steps, inspected=inspected, obstacle=self._obstacle))

    def _is_one_layer(self, call: ModuleCall) -> bool:
        """A compiled function may call any layer of the model, and our marks could not step aside in time."""
        if compiled.is_compiled_function(getattr(call.proceed, "func", None)):
            return True
        has_compiled_function = compiled.compilations() > 0 and not self._has_compiled_module
        return has_compiled_function and next(call.module.children(), None) is not None

    def _finish(self, step: _Step) -> None:
        start_s = time.thread_time()
        if not step.inspection.stop():
            self._obstacle = "the script was stopped within the inspected step"
            return
        self._current = None
        # A busy host is not to use up the budget.
        self._schedule.note_cost(time.thread_time() - start_s)
        if compiled.compilations() > step.compilations:
            self._obstacle = "torch.compile was at work in each inspected step"
        elif step.inspection.trace is not None:
            self._finished.append(step)
            self._runtime = _runtime()
            self._overhead = self._overhead or measure_overhead()

    def _analyse(self, step: _Step) -> InspectedStep:
        typical_for = []
        if not step.inspection.is_cut:
            typical_for = self._signatures.typical_modules(step.signature)
        costs = attribute(step.inspection, self._overhead or Overhead())
        return InspectedStep(index=step.index, typical_for=typical_for, costs=costs)

    def _before_fork(self) -> None:
        """A child that inherits a running trace can start none of its own."""
        if self._current is not None and self._current.inspection.is_between_calls():
            self.end_inspection()

    def _make_way(self) -> None:
        """Gives up the step, since the script is about to start torch's profiler."""
        with self._guarded():
            step = self._current
            if step is not None:
                self._obstacle = _SCRIPTS_PROFILER
                self._current = None
                step.inspection.close()
                step.inspection.stop()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The profiler's interfaces differ between torch's releases."""
        try:
            yield
        except Exception as error:
            self._obstacle = f"tracing failed with torch {torch.__version__} ({type(error).__name__}: {error})"
            step = self._current
            self._current = None
            if step is not None:
                with suppress(Exception):
                    step.inspection.close()
                    step.inspection.stop()


def _runtime() -> Runtime:
    return Runtime(
        python=sys.executable,
        torch_folder=str(Path(torch.__file__).parents[1]),
        environment={name: value for name, value in os.environ.items() if name.startswith(_LIBRARY_SETTINGS)},
        cores=_cores(),
        threads=torch.get_num_threads(),
    )


def _cores() -> list[int]:
    """Returns the cores of all this process's threads, since OpenMP may have bound each to one. Only Linux tells."""
    cores: set[int] = set()
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            cores |= os.sched_getaffinity(int(task.name))
    return sorted(cores)
