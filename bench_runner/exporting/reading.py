"""Lets `check` turn a file of real input into an export's calls, without the model's source."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.verification_input import audio_batch, batch_from_tensors, preprocessing_for, saved_tensors
from bench_runner.config.listing import list_folder
from bench_runner.core.privacy import without_paths
from bench_runner.core.targets import is_saved_file
from bench_runner.data.image_file import read_image
from bench_runner.data.left_out import names_with_suffix
from bench_runner.exporting import layout
from bench_runner.models.examples.resizing import batch_size_of, with_batch_size
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.images.decoding import SUFFIXES
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.audio_file import read_audio
from bench_runner.status import DataError

_PROCESSOR_FILES = (
    "tokenizer*.json",
    "*_tokens*.json",
    "*processor_config.json",
    "config.json",
    "sentence_*config.json",
    "config_sentence_transformers.json",
    "chat_template*",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.spm",
)
MOST_TRACK_S = 40
_AUDIO_CALLS = 3
_MOST_PICTURES = 128
SavedCall = tuple[str | None, Any]  # a method's name, or None for the model itself, and its arguments


def describe_reading(benchmark: Benchmark, example: Inputs, folder: Path) -> dict[str, Any]:
    """Returns what `read_calls` needs, as plain values. A tokenizer or processor is copied into the export's folder."""
    model = benchmark.samples.model
    config = benchmark.config
    reading: dict[str, Any] = {"names": [spec.name for spec in model.inputs]}
    reading["sample_rate"] = model.audio and model.audio.sample_rate
    if example[0].dim() == 4:
        reading["preprocessing"] = asdict(preprocessing_for(model, config.data))
    if isinstance(config.model, HfModel) and config.model.head and not config.model.example and model.sampler:
        copy_processor(config.model, folder)
        reading["hf"] = {"options": hf_options(config.model), "asked": asdict(model.sampler.request) | {"file": None}}
    return reading


def hf_options(model: HfModel) -> dict[str, Any]:
    """Returns the options that decide how the model's input is made."""
    options = model.model_dump(include={"source", "head", "task", "decoder_tokens", "pooling"}) | {"name": "model"}
    options["loss"] = MODELS_OWN_LOSS if model.loss == MODELS_OWN_LOSS else None
    return options


def copy_processor(model: HfModel, folder: Path) -> None:
    """Copies the model's tokenizer or processor into the export's folder."""
    from bench_runner.models.sources.hf.loading import folder_of

    source = folder_of(model)
    target = folder / layout.PROCESSOR
    target.mkdir(parents=True, exist_ok=True)
    for file in {file for pattern in _PROCESSOR_FILES for file in source.glob(pattern) if file.is_file()}:
        content = file.read_bytes()
        if file.name.endswith("config.json"):
            content = json.dumps(without_paths(json.loads(content))).encode()
        (target / file.name).write_bytes(content)


def read_calls(path: str, saved: dict[str, Any], folder: Path, original: Callable[[], nn.Module]) -> list[SavedCall]:
    """Returns calls like those of the claim, from the input at `path`. `original` loads the model."""
    reading = saved["reading"]
    method, like = saved["claim"][0]
    if method:
        track, rate = like
        audio = read_audio(path, rate, len(track))
        return [(method, (audio[:, : MOST_TRACK_S * rate], rate))]
    if is_saved_file(path):
        tensors = saved_tensors(path, reading["names"])
        count = min(_MOST_PICTURES, math.ceil(batch_size_of(tensors) / batch_size_of(like)))
        batches = [batch_from_tensors(path, tensors, like, call + 1) for call in range(count)]
    elif "hf" in reading and not Path(path).is_dir():
        batches = _processed(path, reading["hf"], folder / layout.PROCESSOR, original())
    elif reading["sample_rate"] and like[0].dim() in (2, 3):
        positions = [call / _AUDIO_CALLS for call in range(_AUDIO_CALLS)]
        batches = [[audio_batch(path, like[0].shape, reading["sample_rate"], position)] for position in positions]
    elif "preprocessing" in reading:
        batches = _pictures(Path(path), like[0].shape, Preprocessing(**reading["preprocessing"]))
    else:
        raise DataError(f"This model does not take {path}. Give its input as tensors, saved with torch.save.")
    return [(None, (*(x.to(like[0].device) for x in batch), *like[len(batch) :])) for batch in batches]


def _processed(path: str, about: dict[str, Any], folder: Path, module: Any) -> list[list[Tensor]]:
    """Returns batches from the file, through the tokenizer or processor that the export holds."""
    from bench_runner.models.sources.hf.inputs import ProcessedInput

    source = ProcessedInput(module.inner, HfModel(**about["options"]), folder, [])
    request = InputRequest(**about["asked"] | {"file": path})
    calls = math.ceil(_MOST_PICTURES / 4 / request.batch_size)
    return [tensors_within(source.make(replace(request, call=call + 1))) for call in range(calls)]


def _pictures(path: Path, shape: torch.Size, preprocessing: Preprocessing) -> list[list[Tensor]]:
    """Returns batches of one picture, or of those in a folder."""
    files = [path]
    if path.is_dir():
        files = [path / name for name in names_with_suffix(list_folder(path, True), SUFFIXES)]
    if not files:
        raise DataError(f"{path} holds no pictures.")
    chosen = files[:: math.ceil(len(files) / _MOST_PICTURES)]
    pictures = torch.stack([read_image(str(file), shape[1:], preprocessing) for file in chosen])
    return [with_batch_size([pictures], shape[0], first) for first in range(0, len(pictures), shape[0])]
