"""CTranslate2, on the CPU or a GPU. A job converts a model once for each precision."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.ctranslate2.architectures import check_code, loader_for
from bench_runner.backends.ctranslate2.conversion import convert, whisper_tokens
from bench_runner.backends.ctranslate2.in_ctranslate2 import LAYOUT_FILE, CTranslate2Engine, check_compute_type
from bench_runner.backends.ctranslate2.quantization import Int8, largest_weight, linear_layers
from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.int8.word_search import WordSearch
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config

_COMPUTE_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8_float32"}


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

        notes = BuildNotes(self.config)
        notes.facts["runtime_version"] = ctranslate2.__version__
        notes.facts["provider"] = device.type.upper()
        load = partial(CTranslate2Engine, compute_type=compute_type, device=device)
        described = (context.name_of(model), model.config.to_json_string(), whisper_tokens(model))
        name = f"ctranslate2-{name_for(described, compute_type, device.type)}"
        if precision.quantize:
            folder = self._in_int8(model, work, name, load, notes)
        else:
            converted = context.job_cache.get(name, partial(convert, model, floats=compute_type))
            notes.note_export(converted, context.measurement_cache.user)
            notes.note_types({precision.computes_in: converted.facts["float"]})
            folder = converted.folder
        return CTranslate2Program(self.config, load(folder), notes, folder, self.device_type)

    def _in_int8(self, model: Any, work: GenerationWork, name: str, load: Any, notes: BuildNotes) -> Path:
        """Returns the folder of the model in int8, with the layers in float that its words need."""
        context = self.context

        def write(folder: Path, float_layers: Sequence[str]) -> dict[str, int]:
            return convert(model, folder, int8=Int8(largest_weight(self.device_type), float_layers))

        choice = WordSearch(
            self.config,
            context,
            model,
            work,
            name=name,
            layers=linear_layers(model),
            rounds="int8_dynamic",
            write=write,
            load=load,
        ).choose()
        converted = context.job_cache.get(
            f"{name}-{name_for(sorted(choice.float_layers))}", partial(write, float_layers=choice.float_layers)
        )
        notes.note_export(converted, context.measurement_cache.user)
        notes.note_int8(choice, quantize_s=0.0)  # Rounding is a part of the conversion.
        notes.note_types({"int8": converted.facts["int8"], "fp32": converted.facts["float"]})
        return converted.folder


class CTranslate2Program(GenerationProgram):
    def __init__(
        self, config: Config, engine: CTranslate2Engine, notes: BuildNotes, folder: Path, device_type: str
    ) -> None:
        super().__init__(config, engine, notes)
        self._folder = folder
        self._device_type = device_type

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        saved = folder / "ctranslate2"
        saved.mkdir()
        for pattern in ("model.bin", "config.json", "*vocabulary.json", LAYOUT_FILE):
            for file in self._folder.glob(pattern):
                shutil.copyfile(file, saved / file.name)
        compute_type = _COMPUTE_TYPES[self.config.precision.computes_in]
        arguments = f"folder / {saved.name!r}, {compute_type!r}, {self._device_type!r}"
        return Recipe(
            [f"model = in_ctranslate2.CTranslate2Engine({arguments})"],
            computes_in_torch=False,
            least=("ctranslate2", "transformers"),
            runs_side_by_side=True,
        )
