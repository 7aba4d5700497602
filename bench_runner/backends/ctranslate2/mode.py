"""CTranslate2, on the CPU or a GPU."""

import shutil
from pathlib import Path
from typing import Any

import ctranslate2

from bench_runner.backends.artifact_cache import CachedArtifact, name_for
from bench_runner.backends.ctranslate2.architectures import check_code, loader_for
from bench_runner.backends.ctranslate2.conversion import convert, whisper_tokens
from bench_runner.backends.ctranslate2.in_ctranslate2 import CTranslate2Engine, check_compute_type
from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.portable.generation import BEAMS

_COMPUTE_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8_float32"}
_FOLDER = "ctranslate2"


class CTranslate2Mode(Mode):
    hides_operators = True
    applies_precision = True

    def build_generation(self, model: Any, work: GenerationWork) -> GenerationProgram:
        context = self.context
        precision = self.config.precision
        device = context.device.torch_device
        compute_type = _COMPUTE_TYPES[precision.computes_in]
        loader_for(model)
        check_code(model)
        check_compute_type(compute_type, device.type, device.index or 0)

        name = name_for(context.name_of(model), model.config.to_json_string(), whisper_tokens(model), compute_type)
        choice = FloatLayers(precision.float_layers or [])
        converted = context.job_cache.get(
            f"ctranslate2-{name_for(name, choice.float_layers)}",
            lambda folder: convert(model, folder, compute_type, choice.float_layers),
        )

        notes = BuildNotes(self.config)
        notes.facts["runtime_version"] = ctranslate2.__version__
        notes.facts["provider"] = device.type.upper()
        notes.note_export(converted, context.measurement_cache.user)
        if precision.quantize:
            notes.note_int8(choice, quantize_s=0.0)
            layers = {"int8": converted.facts["int8"], "fp32": converted.facts["float"]}
        else:
            layers = {precision.computes_in: converted.facts["float"]}
        notes.note_types(layers)

        engine = CTranslate2Engine(converted.folder, compute_type, device)
        engine.proven = (BEAMS,)  # The check of the words judges them.
        return CTranslate2Program(self.config, engine, notes, converted, device.type)


class CTranslate2Program(GenerationProgram):
    def __init__(
        self, config: Config, engine: CTranslate2Engine, notes: BuildNotes, converted: CachedArtifact, device_type: str
    ) -> None:
        super().__init__(config, engine, notes)
        self._converted = converted
        self._device_type = device_type

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        shutil.copytree(self._converted.folder, folder / _FOLDER, ignore=shutil.ignore_patterns("about.json"))
        (folder / _FOLDER).chmod(folder.stat().st_mode)  # The cache's folders are their owner's alone.
        compute_type = _COMPUTE_TYPES[self.config.precision.computes_in]
        arguments = f"folder / {_FOLDER!r}, {compute_type!r}, {self._device_type!r}"
        return Recipe(
            [f"model = in_ctranslate2.CTranslate2Engine({arguments})"],
            computes_in_torch=False,
            least=("ctranslate2",),
            runs_side_by_side=True,
        )
