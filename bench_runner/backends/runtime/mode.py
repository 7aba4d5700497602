"""Builds a program in a runtime: exports the graph, cuts out what must stay in torch, quantizes and loads the rest."""

import shutil
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.graph.program import GraphProgram, RuntimeClock, export_graph
from bench_runner.backends.mode import Mode
from bench_runner.backends.program import Program, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.runtime.accepted_parts import load_accepted_parts
from bench_runner.backends.runtime.int8_parts import quantize_parts
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.backends.workload import Workload
from bench_runner.portable import numpy_model
from bench_runner.portable.glue import RunPart
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.parts import OnnxModel, OnnxPart


class RuntimeMode(Mode):
    """The mode of a runtime that reads ONNX. A subclass only names its `Runtime`."""

    hides_operators = True
    applies_precision = True
    runtime: ClassVar[type[Runtime]]

    def build(self, module: nn.Module, workload: Workload) -> Program:
        runtime = self.runtime(self.config, self.context)
        runtime.notes.facts |= runtime.describe()
        self.context.measurement_cache.folder.mkdir(parents=True, exist_ok=True)
        export = export_graph(self, module, workload, runtime.notes)
        runtime.shapes = export.shapes
        runtime.call_shapes = [call.shapes for call in workload.calls]
        model, runs = load_accepted_parts(runtime, export)
        if self.config.precision.quantize:
            covered = replace(workload, widened=export.shapes)
            model = quantize_parts(runtime, module, covered, form=export.form, model=model, runs=runs)
            runs.clear()  # The float parts are freed before the int8 ones are built.
            runs = runtime.load_all(model)
        _note_types(runtime, model, runs)
        program = RuntimeProgram(runtime, model, runs, export.form)
        if not workload.shapes.is_fixed:
            program.shapes = export.shapes
        return program


def _note_types(runtime: Runtime, model: OnnxModel, runs: list[RunPart]) -> None:
    """Records the types that the runtime really computes in. Only a measurement's first process asks it."""

    def count(_: Path) -> dict[str, Any]:
        return sum(map(runtime.types_in, model.parts, runs), Counter[str]())

    types = runtime.context.measurement_cache.get(f"types-{name_for(model.parts[0].file)}", count)
    runtime.notes.note_types(types.facts)


class RuntimeProgram(GraphProgram):
    """The parts that a runtime has loaded, joined by the glue that runs in torch."""

    def __init__(self, runtime: Runtime, model: OnnxModel, runs: list[RunPart], form: OutputForm) -> None:
        clock = RuntimeClock(runtime.context.device)
        forward = model.joined(runs, form, wrap=clock.timed)
        super().__init__(runtime.config, forward, runtime.notes, clock)
        self.build_s = runtime.build_s
        self.model = model
        self._runtime = runtime
        self._form = form

    def save(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for part in self.model.parts:
                for file in _files_of(part):
                    archive.write(file, file.name)
            archive.writestr("glue.py", self.model.glue.source.strip() + "\n")
            with archive.open("constants.pt", "w", force_zip64=True) as constants:
                torch.save(self.model.glue.constants, constants)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        model = replace(self.model, parts=[self._runtime.as_loaded(part) for part in self.model.parts])
        for part in model.parts:
            for file in _files_of(part):
                shutil.copyfile(file, folder / file.name)
        write((model.in_folder(Path()), self._form), folder / "glue.pt")
        recipe = replace(self._runtime.recipe(), runs_side_by_side=not model.glue.keeps_state)
        plain_form = self._form.plain()
        if model.whole and plain_form and self._runtime.takes_arrays:
            numpy_model.save(folder, model.parts[0].file.name, model.whole, plain_form)
            return replace(recipe, numpy_code=self._runtime.numpy_code())
        return recipe


def _files_of(part: OnnxPart) -> list[Path]:
    """Returns the part's file, and those beside it that hold its weights."""
    beside = part.file.parent.glob(f"{part.file.name.partition('.')[0]}.*")
    return [part.file, *(file for file in beside if file.suffix in (".data", ".bin"))]
