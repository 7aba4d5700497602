"""The calls of an export of `generate`: the real ones of its proof, the folder's own, and those of a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.generation.forced import first_window, inputs_by_name
from bench_runner.benchmarks.generation.free import FreeGeneration
from bench_runner.benchmarks.generation.options import DEFAULT_NEW_TOKENS
from bench_runner.benchmarks.generation.source import HeldOutPrompts, prompt_calls, timed_of
from bench_runner.benchmarks.real_calls.sample import RealCall, RealCalls
from bench_runner.config.config import Config
from bench_runner.core.targets import is_saved_file
from bench_runner.exporting import layout, pickling
from bench_runner.exporting.reading import copy_processor
from bench_runner.exporting.replay_samples import MIX, some_of
from bench_runner.exporting.synthetic_samples import outlined
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.saved import read_example
from bench_runner.models.sources.hf.prompts import PromptMaker, source_folder
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.portable.arguments import Arguments, CallForm
from bench_runner.protocol import ExportOrder
from bench_runner.status import DataError

Samples = dict[str, Any]
_SYNTHETIC_CALLS = 3
_SYNTHETIC_MIX = 8
# The options that are no number, and still hold none of the user's words.
_IMPERSONAL = ("language", "task", "cache_implementation", "early_stopping", "eos_token_id", "temperature")


def write_samples(benchmark: FreeGeneration, order: ExportOrder) -> None:
    """Writes the real calls outside the folder, and into it those that it may hold."""
    folder = Path(order["folder"])
    source = source_folder(benchmark.module)
    if source:
        copy_processor(HfModel(source="hf", name=str(source)), folder)
    first = benchmark.call_of(benchmark.held_out[0].tensors)
    settings = _settings_of(benchmark.module, first)
    saved = _samples_of(benchmark.held_out, benchmark.timed, benchmark.form, benchmark.added_options)
    saved |= {"settings": settings, "audio_s": benchmark.work_sizes.get("audio_s")}
    pickling.write(saved, Path(order["samples"]))
    if not order["keeps_samples"]:
        saved = _synthetic(benchmark, settings)
    pickling.write(saved, folder / layout.SAMPLES)


def _samples_of(
    checked: Sequence[RealCall], timed: Sequence[RealCall], form: CallForm | None, options: dict[str, Any]
) -> Samples:
    def copied(call: RealCall) -> Inputs:  # A view would take all of its base into a file.
        return tuple(x.to("cpu", copy=True) for x in call.tensors)

    return {
        "claim": [(None, copied(call)) for call in checked],
        "references": [call.references for call in checked],
        MIX: list(map(copied, timed)),
        "form": form,
        "options": options,
        "is_synthetic": False,
    }


def _synthetic(benchmark: FreeGeneration, settings: dict[str, Any]) -> Samples:
    """Returns outlines of the calls, which keep their sizes and none of their values."""
    model = benchmark.module
    ranked = sorted(benchmark.timed, key=lambda call: benchmark.shape_of(call.tensors, kind=0)["size"])
    calls = [first_window(model, inputs_by_name(model, benchmark.call_of(call.tensors))) for call in ranked]
    mix = [outlined(list(inputs.values())) for inputs in some_of(calls, _SYNTHETIC_MIX)]
    claim = [(None, call) for call in some_of(mix, _SYNTHETIC_CALLS)]
    return {
        "claim": claim,
        "references": [()] * len(claim),
        MIX: mix,
        "form": CallForm.of_tensors(list(calls[0])),
        "options": settings,
        "settings": settings,
        "audio_s": None,
        "is_synthetic": True,
    }


def _settings_of(model: Any, call: Arguments) -> dict[str, Any]:
    """Returns a call's options as keywords, without those that may hold the user's words, such as a prompt."""
    _, kwargs = call
    options = {}
    if kwargs.get("generation_config") is not None:
        own = vars(model.generation_config)
        options = {name: value for name, value in vars(kwargs["generation_config"]).items() if value != own.get(name)}
    return {
        name: value
        for name, value in (options | kwargs).items()
        if not (name.startswith("_") or value is None or isinstance(value, Tensor))
        and (isinstance(value, int | float) or name in _IMPERSONAL)
    }


def read_samples(path: str, model: Any, config: Config, settings: dict[str, Any]) -> Samples:
    """Returns the samples of a file of prompts, a folder of recordings, or saved calls."""
    maker = PromptMaker(model, settings.get("max_new_tokens") or DEFAULT_NEW_TOKENS)
    if is_saved_file(path):
        real = _saved_calls(path, maker)
    elif model.name_or_path:
        preparation = maker.processor(config.chunk_of("generate"))
        real = prompt_calls(path, preparation, [config.batch_size_of("generate")], _flattened, config.seed)
    else:
        raise DataError("This export holds no tokenizer or processor. Give a list of calls, saved with torch.save.")
    timed = timed_of(real, is_brief=False)
    saved = _samples_of(HeldOutPrompts(real, config).for_check("any"), timed, real.form, settings)
    return saved | {"settings": settings, "audio_s": sum(call.audio_s for call in timed) or None}


def _saved_calls(path: str, maker: PromptMaker) -> RealCalls:
    """Returns the calls of a saved list. Each is the main input, or a dict of inputs."""
    saved = read_example(path, is_trusted=False)
    calls = []
    for call in saved if isinstance(saved, list) else [saved]:
        given = call if isinstance(call, Mapping) else {maker.main_input: call}
        inputs = {name: given[name] for name in sorted(given) if maker.takes(name) and isinstance(given[name], Tensor)}
        if maker.main_input not in inputs:
            raise DataError(f"A call in {path} has no {maker.main_input}. Give each as that tensor, or as a dict.")
        calls.append(_flattened(inputs))
    if len({call.form for call in calls}) != 1:
        raise DataError(f"{path} needs one call or more, which all have the same inputs.")
    return RealCalls(calls)


def _flattened(inputs: dict[str, Tensor]) -> RealCall:
    tensors = tuple(inputs.values())
    return RealCall(tensors, batch_size_of(tensors), CallForm.of_tensors(list(inputs)))
