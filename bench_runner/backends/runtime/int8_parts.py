"""Quantizes a cut model with its runtime's own quantizer, and leaves in float the layers that would lose too much."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.backends.artifact_cache import CachedArtifact, name_for
from bench_runner.backends.context import Inputs
from bench_runner.backends.int8.repair import FloatLayers, Int8Search, is_only_shown
from bench_runner.backends.program import Forward
from bench_runner.backends.runtime.onnx_files import with_folded_norms
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.backends.workload import Workload
from bench_runner.portable.glue import RunPart
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.parts import OnnxModel, contiguous

_STEP_IN_SCREENING = 3  # A screening calibrates on one call in so many.
PartInputs = list[Sequence[Tensor]]  # what one part is given, in each call of the model


def quantize_parts(
    runtime: Runtime, module: nn.Module, workload: Workload, form: OutputForm, model: OnnxModel, runs: list[RunPart]
) -> OnnxModel:
    """Returns the model with its parts in int8. `runs` are its float parts, loaded."""
    config = runtime.config
    context = runtime.context
    samples = cache(partial(context.calibration_for, workload))

    sample_step = 1
    if config.precision.quantize == "int8" and is_only_shown(config):
        sample_step = _STEP_IN_SCREENING

    @cache
    def calibration_inputs() -> list[PartInputs]:
        if config.precision.quantize != "int8":  # Dynamic scales need no calibration.
            return [[] for _ in runs]
        return _inputs_of_parts(model, runs, samples()[::sample_step])

    source = name_for(model.parts[0].file)

    def name_of(choice: FloatLayers) -> str:
        method = (config.optimize.mode, config.precision.quantize, context.calibration_name, choice.has_row_scales)
        return f"int8-{name_for(source, method, sample_step, sorted(choice.float_layers))}"

    def quantized_files(choice: FloatLayers) -> CachedArtifact:
        def write(folder: Path) -> dict[str, Any]:
            context.report("quantizing")
            pairs = zip(_for_quantizer(runtime, model).parts, calibration_inputs(), strict=True)
            return {"files": [runtime.quantize(part, folder, choice, batches).name for part, batches in pairs]}

        return context.job_cache.get(name_of(choice), write)

    made_for_trials: set[str] = set()

    def trial(float_layers: Collection[str], has_row_scales: bool = False) -> Forward:
        choice = FloatLayers(list(float_layers), has_row_scales)
        if not context.job_cache.find(name_of(choice)):  # Another experiment may be using one that is there.
            made_for_trials.add(name_of(choice))
        candidate = _with_files(model, quantized_files(choice))
        return candidate.joined([runtime.load(part) for part in candidate.parts], form)

    trial_by_rows = None
    if runtime.offers_row_scales:
        trial_by_rows = partial(trial, has_row_scales=True)
    choice = Int8Search(config, context, module, source, model.layers, samples, trial, trial_by_rows).choose()
    for name in made_for_trials - {name_of(choice)}:
        context.job_cache.discard(name)
    files = quantized_files(choice)
    runtime.notes.note_int8(choice, files.seconds)
    return _with_files(model, files)


def _for_quantizer(runtime: Runtime, model: OnnxModel) -> OnnxModel:
    """Returns the model with its batch norms folded, if its convolutions are to be quantized."""
    if runtime.config.precision.quantize != "int8":
        return model

    def fold(folder: Path) -> dict[str, Any]:
        return {"is_folded": [with_folded_norms(part, folder) is not part for part in model.parts]}

    entry = runtime.context.job_cache.get(f"folded-{name_for(model.parts[0].file)}", fold)
    files = [part.file for part in model.parts]
    for place, is_folded in enumerate(entry.facts["is_folded"]):
        if is_folded:
            files[place] = entry.folder / files[place].name
    return model.with_files(files)


def _inputs_of_parts(model: OnnxModel, runs: list[RunPart], samples: list[Inputs]) -> list[PartInputs]:
    """Returns what each part is given when the float model runs on the samples."""
    if model.whole:
        return [[[batch[place].contiguous() for place in model.whole.inputs] for batch in samples]]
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
