"""One module's graph for one shape of input. It is captured once in a job, and then taken from the cache."""

import hashlib
import pickle
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import cloudpickle
import torch
from torch import nn
from torch._export.serde.serialize import SerializeError

from bench_runner.backends.artifact_cache import ArtifactCache, CachedArtifact, name_for
from bench_runner.backends.graph.capture import Captured, capture
from bench_runner.backends.workload import Workload
from bench_runner.config.precision import Precision
from bench_runner.models.state import bytes_of
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.shapes import ShapeRange


class CachedGraph:
    def __init__(
        self, cache: ArtifactCache, model_name: str, module: nn.Module, workload: Workload, precision: Precision
    ) -> None:
        """`model_name` stands for the module's code and weights."""
        if isinstance(workload, tuple):
            workload = Workload.of_tensors(workload)
        inputs = workload.example.tensors
        self.shapes = ShapeRange.around([workload.example.shapes])
        self.cache = cache
        self._module = module
        self._inputs = inputs
        self._precision = precision
        # By their values too, since the graph holds what Python read from them.
        example = [(x.shape, x.stride(), x.dtype, x.device, hashlib.sha256(bytes_of(x)).digest()) for x in inputs]
        self.name = name_for(model_name, example, precision.weights, precision.autocast)
        self._fresh: Captured | None = None
        self.graph: CachedArtifact = cache.get(f"graph-{self.name}", self._capture)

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
        return capture(self._module, self._inputs, self._precision).program

    def _capture(self, folder: Path) -> None:
        self._fresh = capture(self._module, self._inputs, self._precision)
        (folder / "form.pickle").write_bytes(cloudpickle.dumps(self._fresh.form))
        with suppress(SerializeError, NotImplementedError):  # Whoever else needs such a graph captures it again.
            torch.export.save(self._fresh.program, folder / "unfinished.pt2")
            (folder / "unfinished.pt2").rename(folder / "program.pt2")
