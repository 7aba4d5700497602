"""One module's graph for a range of shapes. It is captured once in a job, and then taken from the cache."""

import hashlib
import pickle
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch._export.serde.serialize import SerializeError

from bench_runner.backends.artifact_cache import ArtifactCache, CachedArtifact, name_for
from bench_runner.backends.graph import long_sums
from bench_runner.backends.graph.any_size import Tracing, capture_for
from bench_runner.backends.graph.capture import Captured
from bench_runner.backends.graph.guards import kind_of_values
from bench_runner.backends.graph.ranges import holds, narrowed
from bench_runner.backends.workload import Inputs, Workload
from bench_runner.config.precision import Precision
from bench_runner.models.state import bytes_of
from bench_runner.portable.any_size import is_channels_last
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.shapes import ShapeRange


class CachedGraph:
    """The graph, and the `shapes` that it holds for: the workload's range, or as much of it as tracing left."""

    def __init__(
        self, cache: ArtifactCache, model_name: str, module: nn.Module, workload: Workload, precision: Precision
    ) -> None:
        """`model_name` stands for the module's code and weights."""
        self.cache = cache
        self.module = module
        self._workload = workload
        self._precision = precision
        self._fresh: Captured | None = None
        # The first graph for inputs of this form serves every workload whose calls it holds for.
        tensors = [_form_of(x, workload.shapes) for x in workload.example.tensors]
        name = name_for(model_name, workload.shapes.axes, tensors, precision.weights, precision.autocast)
        self.graph: CachedArtifact = cache.get(f"graph-{name}", self._capture)
        if not self._suits(self.graph.facts):
            name = name_for(name, self._name_of_shapes, self._name_of_values)
            self.graph = cache.get(f"graph-{name}", self._capture)
        facts = self.graph.facts
        shapes = narrowed(workload.shapes, facts["conditions"])
        assert shapes is not None
        self.shapes: ShapeRange = shapes
        largest = {axis: most for axis, (_, most) in shapes.bounds.items()}
        long_sums_in_range = [holds(is_long, largest) for is_long in facts["long_sums"]]
        self.name = name_for(name, facts["made_for"], long_sums_in_range)  # for what is made from the graph

    @cached_property
    def inputs(self) -> Inputs:
        """Real tensors of the sizes that the graph was traced at."""
        return Tracing(**self.graph.facts["tracing"]).inputs(self._workload)

    @cached_property
    def form(self) -> OutputForm:
        form: OutputForm = pickle.loads((self.graph.folder / "form.pickle").read_bytes())
        return form

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        if self._fresh:
            return self._fresh.program
        saved = self.graph.folder / "program.pt2"
        if saved.exists():
            return torch.export.load(saved)
        return Tracing(**self.graph.facts["tracing"]).capture(self.module, self._workload, self._precision).program

    @cached_property
    def _name_of_shapes(self) -> str:
        return name_for(self._workload.shapes, [call.shapes for call in self._workload.calls])

    @cached_property
    def _name_of_values(self) -> str:
        return name_for([hashlib.sha256(bytes_of(x)).digest() for x in self._workload.example.tensors])

    def _suits(self, facts: dict[str, Any]) -> bool:
        made_for_shapes, made_for_values = facts["made_for"]
        if made_for_values not in (None, self._name_of_values):
            return False
        shapes = narrowed(self._workload.shapes, facts["conditions"])
        if shapes is None:
            return False
        return made_for_shapes == self._name_of_shapes or all(shapes.covers(x.shapes) for x in self._workload.calls)

    def _capture(self, folder: Path) -> dict[str, Any]:
        graph = capture_for(self.module, self._workload, self._precision)
        self._fresh = graph.captured
        (folder / "form.pickle").write_bytes(cloudpickle.dumps(self._fresh.form))
        with suppress(SerializeError, NotImplementedError):  # Whoever else needs such a graph captures it again.
            torch.export.save(self._fresh.program, folder / "unfinished.pt2")
            (folder / "unfinished.pt2").rename(folder / "program.pt2")
        return {
            "made_for": [self._name_of_shapes, self._name_of_values if self._fresh.holds_values else None],
            "tracing": asdict(graph.tracing),
            "conditions": graph.conditions,
            "long_sums": long_sums.conditions_in(self._fresh.program, self._workload.shapes),
        }


def _form_of(x: Tensor, shapes: ShapeRange) -> tuple[Any, ...]:
    """All of an input that its graph depends on, but for its shape and its very values."""
    layout: Any = x.layout
    if x.layout == torch.strided and shapes.is_fixed:
        layout = x.stride()
    elif x.layout == torch.strided:
        layout = is_channels_last(x)
    return x.dtype, x.device, layout, kind_of_values(x)
