"""What the modes that run an exported graph share: the export, and the share of a step that their program takes."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from bench_runner.backends.artifact_cache import CachedArtifact
from bench_runner.backends.graph.stages import Export
from bench_runner.backends.mode import Mode
from bench_runner.config.config import Config
from bench_runner.protocol import RUNTIME_NS

T = TypeVar("T")


class ExportedMode(Mode):
    hides_operators = True

    def __init__(self, config: Config, device_type: str) -> None:
        super().__init__(config, device_type)
        self._marks: list[tuple[Any, Any]] = []
        self._inside_s = 0.0

    def export(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Export:
        name = self.quantized_name or self.context.name_of(module)
        export = Export(self.context.shared, name, module, inputs, self.spec.precision_in_torch(self.config.precision))
        self.note_assumptions(export.form.assumptions)
        return export

    def note_export(self, *entries: CachedArtifact) -> None:
        self.facts["export_s"] = self.facts.get("export_s", 0.0) + sum(entry.seconds for entry in entries)
        self.facts["export_reused"] = self.facts.get("export_reused", True) and all(
            entry.maker != self.context.shared.user for entry in entries
        )

    def timed(self, run: Callable[..., T]) -> Callable[..., T]:
        mark, marks = self.context.device.mark, self._marks

        def timed_run(*inputs: Tensor) -> T:
            start = mark()
            outputs = run(*inputs)
            marks.append((start, mark()))
            return outputs

        return timed_run

    def counters(self) -> dict[str, int]:
        self.context.device.synchronize()
        self._inside_s += sum(self.context.device.between(*pair) for pair in self._marks)
        self._marks.clear()
        return {RUNTIME_NS: round(self._inside_s * 1e9)}
