"""Builds OpenVINO's engine for a model that generates. A job converts the model once, for all precisions."""

import shutil
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from bench_runner.backends.artifact_cache import CachedArtifact, name_for
from bench_runner.backends.context import Context
from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.int8.word_search import WordSearch, main_input
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.openvino.compiled import describe, has_dynamic_int8, note_threads, options_for, types_in
from bench_runner.backends.openvino.generation_int8 import compress, layers_of
from bench_runner.backends.openvino.generation_models import check_architecture
from bench_runner.backends.openvino.generation_proof import difference_from
from bench_runner.backends.openvino.in_openvino import check_floats
from bench_runner.backends.openvino.in_openvino_generation import OpenVinoEngine
from bench_runner.backends.program import Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.config.precision import Precision
from bench_runner.status import Unsupported


def build(config: Config, context: Context, model: Any, work: GenerationWork) -> GenerationProgram:
    precision = config.precision
    options = options_for(precision)
    check_architecture(model)
    check_floats(options["floats"])
    if precision.quantize == "int8_dynamic" and not has_dynamic_int8():
        raise Unsupported("OpenVINO rounds activations only on a CPU with AVX-512 VNNI. Use precision=int8_weights.")
    options["has_encoder"] = model.config.is_encoder_decoder

    def load(folder: Path) -> OpenVinoEngine:
        return OpenVinoEngine(folder, **options)

    notes = BuildNotes(config)
    notes.facts |= describe()
    graphs = _converted(context, model, work)
    notes.note_export(graphs, context.measurement_cache.user)
    if precision.quantize:
        choice = WordSearch(
            config,
            context,
            model,
            work,
            name=graphs.folder.name,
            layers=list(layers_of(model)),
            rounds="int8_weights",  # OpenVINO's scales for activations are too fine to matter.
            write=partial(compress, model, graphs.folder),
            load=load,
        ).choose()
        graphs = context.job_cache.get(
            f"{graphs.folder.name}-int8-{name_for(sorted(choice.float_layers))}",
            partial(compress, model, graphs.folder, float_layers=choice.float_layers),
        )
        notes.note_int8(choice, graphs.seconds)

    engine = load(graphs.folder)
    note_threads(engine.decoder, notes)
    compiled = [graph for graph in (engine.encoder, engine.decoder) if graph is not None]
    types = context.measurement_cache.get(
        f"types-{name_for(graphs.folder.name, options)}", lambda _: sum(map(types_in, compiled), Counter[str]())
    )
    notes.note_types(types.facts)
    return OpenVinoGeneration(config, engine, notes, graphs.folder, options)


def _converted(context: Context, model: Any, work: GenerationWork) -> CachedArtifact:
    """Returns the graphs in fp32. A failure is kept too, so that no other precision waits for it again."""
    source = None
    item_shape = None
    if model.config.is_encoder_decoder:
        source = main_input(model, work.calls[0])
        if source.is_floating_point():
            item_shape = source.shape[1:]

    def make(folder: Path) -> dict[str, Any]:
        context.report("converting the model for OpenVINO")
        return {"failure": _convert(model, source, folder)}

    name = name_for(context.name_of(model), model.config.to_json_string(), item_shape)
    graphs = context.job_cache.get(f"openvino-generation-{name}", make)
    if graphs.facts["failure"]:
        raise Unsupported(f"OpenVINO cannot generate with {type(model).__name__}: {graphs.facts['failure']}.")
    return graphs


def _convert(model: Any, source: Tensor | None, folder: Path) -> str | None:
    """Writes the graphs and proves them. Returns why that failed, if it did."""
    from bench_runner.backends.openvino.generation_graphs import convert  # Its exporter is slow to import.

    try:
        convert(model, source, folder)
        engine = OpenVinoEngine(folder, has_encoder=source is not None, **options_for(Precision()))
        return difference_from(model, engine, source)
    except (MemoryError, OSError):
        raise
    except Exception as error:  # The exporters and the model's own code raise errors of any kind.
        traceback.print_exc()
        return f"converting it failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


class OpenVinoGeneration(GenerationProgram):
    def __init__(
        self, config: Config, engine: OpenVinoEngine, notes: BuildNotes, graphs: Path, options: dict[str, Any]
    ) -> None:
        super().__init__(config, engine, notes)
        self._graphs = graphs
        self._options = options

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        for file in [*self._graphs.glob("*.xml"), *self._graphs.glob("*.bin")]:
            shutil.copyfile(file, folder / file.name)
        keywords = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return Recipe(
            [f"model = in_openvino_generation.OpenVinoEngine(folder, {keywords})"],
            least=("openvino", "transformers"),
            runs_side_by_side=True,
        )
