"""What the programs that run an exported graph share: the export, and the share of a step that the graph takes."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Forward, Program
from bench_runner.backends.workload import Workload
from bench_runner.config.config import Config
from bench_runner.devices.device import Device
from bench_runner.protocol import RUNTIME_NS

T = TypeVar("T")


def export_graph(mode: Mode, module: nn.Module, workload: Workload, notes: BuildNotes) -> CachedGraph:
    """Returns the module's graph for these calls, from the job's cache if it is there."""
    context = mode.context
    name = context.name_of(module)
    export = CachedGraph(context.job_cache, name, module, workload, mode.spec.precision_in_torch(mode.config.precision))
    notes.note_assumptions(export.form.assumptions)
    notes.note_export(export.graph, context.job_cache.user)
    return export


class RuntimeClock:
    """Adds up the time that a step spends outside PyTorch, on the device's own timeline."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spans: list[tuple[Any, Any]] = []
        self._total_s = 0.0

    def timed(self, run: Callable[..., T]) -> Callable[..., T]:
        """Returns `run`, with its calls counted in the total."""
        mark = self._device.mark
        spans = self._spans

        def timed_run(*inputs: Tensor) -> T:
            start = mark()
            outputs = run(*inputs)
            spans.append((start, mark()))
            return outputs

        return timed_run

    def total_s(self) -> float:
        self._device.synchronize()
        self._total_s += sum(self._device.between(start, end) for start, end in self._spans)
        self._spans.clear()
        return self._total_s


class GraphProgram(Program):
    """A program whose graph runs outside PyTorch."""

    def __init__(self, config: Config, forward: Forward, notes: BuildNotes, clock: RuntimeClock) -> None:
        super().__init__(config, forward, notes)
        self._clock = clock

    def counters(self) -> dict[str, int]:
        return {RUNTIME_NS: round(self._clock.total_s() * 1e9)}
