"""What the runtimes share: exporting, finding what must stay in torch, quantizing, and saying what really ran."""

import shutil
import tempfile
import time
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bench_runner import portable
from bench_runner.backends.artifact_cache import CachedArtifact, name_for
from bench_runner.backends.graph.cutting import Cutter
from bench_runner.backends.graph.mode import ExportedMode
from bench_runner.backends.graph.stages import Export
from bench_runner.backends.int8.repair import choose_float_layers
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.runtime.onnx_files import read_model, write_model, write_part
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnnxModel, OnnxPart, contiguous
from bench_runner.status import Unsupported

Batches = Iterable[Sequence[Tensor]]

_NO_REFUSAL = (Unsupported, MemoryError, OSError, torch.OutOfMemoryError)  # These say nothing of an operator.


class RuntimeMode(ExportedMode, ABC):
    applies_precision = True
    # Builds a part in the runtime. That is called with contiguous tensors, and returns new ones.
    start: ClassVar[Callable[..., RunPart]]
    has_torch_between = False  # whether torch computes before or after a part, on the cores that the runtime uses

    @property
    def allows_tf32(self) -> bool:
        """On a GPU the runtimes use it by default, as cuDNN does."""
        return self.context.device.has_tf32 and self.config.precision.tf32 is not False

    @abstractmethod
    def describe(self) -> Figures:
        """Its `runtime_version` and `provider`. Raises Unsupported if it cannot run here."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The keywords of `start`, as plain values."""

    def load(self, part: OnnxPart) -> RunPart:
        return type(self).start(self.as_loaded(part), **self.options())

    @abstractmethod
    def quantize(self, part: OnnxPart, folder: Path, float_layers: Collection[str], batches: Batches) -> Path:
        """Writes the part in int8, as a file that `load` takes. `batches` are its inputs to calibrate on."""

    @abstractmethod
    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        """The convolutions and matrix products of the program that the runtime built, by the type they compute in."""

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        self.facts |= self.describe()
        self.context.own.folder.mkdir(parents=True, exist_ok=True)
        export = self.export(module, inputs)
        entry, model, runs = self._taken(export)
        self.note_export(export.graph, entry)
        self.facts["torch_operators"] = entry.facts["in_torch"] or None
        if self.config.precision.quantize:
            model, runs = self._in_int8(module, inputs, export, model, runs)
        self._model, self._form = model, export.form
        self._note_types(model, runs)
        return model.joined(list(map(self.timed, runs)), export.form)

    def save(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for part in self._model.parts:
                for file in part.file.parent.glob(f"{part.file.stem}.*"):
                    archive.write(file, file.name)
            archive.writestr("glue.py", self._model.glue.source.strip() + "\n")
            with archive.open("constants.pt", "w", force_zip64=True) as constants:
                torch.save(self._model.glue.constants, constants)

    def hand_over(self, folder: Path) -> Recipe:
        start = type(self).start
        home, _, name = start.__module__.rpartition(".")
        if home != portable.__name__:
            return super().hand_over(folder)
        model = OnnxModel(self._model.glue, list(map(self.as_loaded, self._model.parts)))
        for part in model.parts:
            for file in part.file.parent.glob(f"{part.file.stem}.*"):
                shutil.copyfile(file, folder / file.name)
        self.write((model.in_folder(Path()), self._form), folder / "glue.pt")
        options = "".join(f", {key}={value!r}" for key, value in self.options().items())
        code = [f"model = parts.load(folder, {name}.{start.__name__}{options})"]
        return Recipe(code, computes_in_torch=self.has_torch_between, least=self.spec.libraries[:1])

    def as_loaded(self, part: OnnxPart) -> OnnxPart:
        """With the file that `start` takes."""
        return part

    def _taken(self, export: Export) -> tuple[CachedArtifact, OnnxModel, list[RunPart]]:
        """Only if the runtime does not take everything that is real-valued is each operator tried on its own."""
        shelf, cutter = export.shelf, cache(lambda: Cutter(export.program))
        refusals = f"refusals-{name_for(export.name, self.spec.mode)}"

        def cut_and_load(refused: list[str]) -> tuple[CachedArtifact, OnnxModel, list[RunPart]]:
            def make(folder: Path) -> dict[str, Any]:
                write_model(cut := cutter().cut(refused), folder)
                return {"in_torch": cut.in_torch}

            entry = shelf.get(f"onnx-{name_for(export.name, refused)}", make)
            model = read_model(entry.folder)
            self._require_parts(model, entry.facts["in_torch"])
            self.has_torch_between = bool(entry.facts["in_torch"])
            return entry, model, self._build(model)

        if not (found := shelf.find(refusals)):
            try:
                return cut_and_load([])
            except _NO_REFUSAL:
                raise
            except Exception:
                found = shelf.get(refusals, lambda _: {"kinds": self._refused_by_runtime(cutter())})
                if not found.facts["kinds"]:
                    raise
        self.note_export(found)
        return cut_and_load(found.facts["kinds"])

    def _refused_by_runtime(self, cutter: Cutter) -> list[str]:
        refused = []
        for kind, part in cutter.one_of_each_call().items():
            try:
                with tempfile.TemporaryDirectory(dir=self.context.own.folder) as folder:
                    self.load(write_part(part, Path(folder, "call.onnx")))
            except _NO_REFUSAL:
                raise
            except Exception as error:
                print(f"optimize={self.spec.mode} does not take {kind}: {error}")
                refused.append(kind)
        return refused

    def _require_parts(self, model: OnnxModel, in_torch: dict[str, str]) -> None:
        if not model.parts:
            causes = [f"it does not take {operator} at {line}" for operator, line in in_torch.items()]
            cause = causes[0] if causes else "the model computes nothing from its input"
            raise Unsupported(f"No part of the model would run in {self.spec.mode}: {cause}.")

    def _in_int8(
        self, module: nn.Module, inputs: tuple[Tensor, ...], export: Export, model: OnnxModel, runs: list[RunPart]
    ) -> tuple[OnnxModel, list[RunPart]]:
        samples = cache(partial(self.context.calibration, inputs))

        @cache
        def inputs_of_parts() -> list[list[Sequence[Tensor]]]:
            seen: list[list[Sequence[Tensor]]] = [[] for _ in runs]

            def noting(place: int, *given: Tensor) -> Sequence[Tensor]:
                seen[place].append([x.clone() for x in given])
                return runs[place](*given)

            forward = model.glue.around([contiguous(partial(noting, place)) for place in range(len(runs))])
            for batch in samples():
                forward(*(x.clone() for x in batch))
            return seen

        def name_of(float_layers: Collection[str]) -> str:
            how = (self.spec.mode, self.config.precision.quantize, self.context.calibration_name, sorted(float_layers))
            return f"int8-{name_for(model.parts[0].file, *how)}"

        def quantized(float_layers: Collection[str]) -> tuple[CachedArtifact, OnnxModel]:
            def make(folder: Path) -> dict[str, Any]:
                is_static = self.config.precision.quantize == "int8"
                batches = inputs_of_parts() if is_static else [[] for _ in runs]
                pairs = zip(model.parts, batches, strict=True)
                return {"files": [self.quantize(part, folder, float_layers, own).name for part, own in pairs]}

            entry = export.shelf.get(name_of(float_layers), make)
            files = zip(model.parts, entry.facts["files"], strict=True)
            return entry, OnnxModel(model.glue, [replace(part, file=entry.folder / name) for part, name in files])

        tried: list[Collection[str]] = []

        def trial(float_layers: Collection[str]) -> Callable[..., Any]:
            tried.append(float_layers)
            candidate = quantized(float_layers)[1]
            return candidate.joined(list(map(self.load, candidate.parts)), export.form)

        choice = choose_float_layers(self.config, self.context, module, model.layers, trial, samples)
        for name in set(map(name_of, tried)) - {name_of(choice.float_layers)}:
            export.shelf.discard(name)
        entry, chosen = quantized(choice.float_layers)
        self.note_int8(choice, entry.seconds)
        runs.clear()
        return chosen, self._build(chosen)

    def _build(self, model: OnnxModel) -> list[RunPart]:
        start, self.build_s = time.perf_counter(), 0.0
        runs = list(map(self.load, model.parts))
        self.build_s += time.perf_counter() - start
        return runs

    def _note_types(self, model: OnnxModel, runs: list[RunPart]) -> None:
        def read(_: Path) -> dict[str, Any]:
            return sum(map(self.types_in, model.parts, runs), Counter[str]())

        self.note_types(self.context.own.get(f"types-{name_for(model.parts[0].file)}", read).facts)
