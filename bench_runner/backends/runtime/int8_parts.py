"""Quantizes a cut model with its runtime's own quantizer, and leaves in float the layers that would lose too much."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.backends.artifact_cache import CachedArtifact, name_for
from bench_runner.backends.context import Inputs
from bench_runner.backends.int8.repair import choose_float_layers
from bench_runner.backends.program import Forward
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.backends.workload import Workload
from bench_runner.portable.glue import RunPart
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.parts import OnnxModel, contiguous

PartInputs = list[Sequence[Tensor]]  # what one part is given, in each call of the model


def quantize_parts(
    runtime: Runtime, module: nn.Module, workload: Workload, form: OutputForm, model: OnnxModel, runs: list[RunPart]
) -> OnnxModel:
    """Returns the model with its parts in int8. `runs` are its float parts, loaded."""
    config = runtime.config
    context = runtime.context
    samples = cache(partial(context.calibration_for, workload))

    @cache
    def calibration_inputs() -> list[PartInputs]:
        if config.precision.quantize != "int8":  # Dynamic scales need no calibration.
            return [[] for _ in runs]
        return _inputs_of_parts(model, runs, samples())

    def name_of(float_layers: Collection[str]) -> str:
        method = (config.optimize.mode, config.precision.quantize, context.calibration_name, sorted(float_layers))
        return f"int8-{name_for(model.parts[0].file, *method)}"

    def quantized_files(float_layers: Collection[str]) -> CachedArtifact:
        def write(folder: Path) -> dict[str, Any]:
            pairs = zip(model.parts, calibration_inputs(), strict=True)
            return {"files": [runtime.quantize(part, folder, float_layers, batches).name for part, batches in pairs]}

        return context.job_cache.get(name_of(float_layers), write)

    tried: set[str] = set()

    def trial(float_layers: Collection[str]) -> Forward:
        tried.add(name_of(float_layers))
        candidate = _with_files(model, quantized_files(float_layers))
        return candidate.joined([runtime.load(part) for part in candidate.parts], form)

    choice = choose_float_layers(config, context, module, model.layers, trial, samples)
    for name in tried - {name_of(choice.float_layers)}:
        context.job_cache.discard(name)
    files = quantized_files(choice.float_layers)
    runtime.notes.note_int8(choice, files.seconds)
    return _with_files(model, files)


def _inputs_of_parts(model: OnnxModel, runs: list[RunPart], samples: list[Inputs]) -> list[PartInputs]:
    """Runs the float model on the samples, and returns what each part was given."""
    seen: list[PartInputs] = [[] for _ in runs]

    def recording(index: int, *tensors: Tensor) -> Sequence[Tensor]:
        seen[index].append([x.clone() for x in tensors])
        return runs[index](*tensors)

    forward = model.glue.around([contiguous(partial(recording, index)) for index in range(len(runs))])
    for batch in samples:
        forward(*(x.clone() for x in batch))
    return seen


def _with_files(model: OnnxModel, files: CachedArtifact) -> OnnxModel:
    return model.with_files([files.folder / name for name in files.facts["files"]])
