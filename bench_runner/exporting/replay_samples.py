"""The calls of a `replay` export: few of them for the folder, and those of a file for `check`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.real_calls.files import calls_in_file
from bench_runner.benchmarks.real_calls.preparation import PlainPictures, PlainRecordings, Preparation
from bench_runner.benchmarks.real_calls.sample import requests_of
from bench_runner.benchmarks.replay import Replay
from bench_runner.core.targets import is_saved_file
from bench_runner.exporting import layout
from bench_runner.exporting.reading import copy_processor, hf_options
from bench_runner.models.examples.resizing import batch_size_of, with_batch_size
from bench_runner.models.examples.saved import read_example
from bench_runner.models.examples.streams import may_be_calls
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.shapes import size_of
from bench_runner.status import DataError

T = TypeVar("T")
MIX = "mix"  # the key of the samples' calls to time
_TEXT_REQUESTS = 32


def size_of_call(inputs: Inputs) -> int:
    return size_of([x.shape for x in inputs])


def ranked_by_size(calls: Sequence[Inputs]) -> list[Inputs]:
    return sorted(calls, key=size_of_call)


def some_of(ranked: Sequence[T], count: int) -> list[T]:
    """Returns at most so many values, each from the middle of an equal share of them."""
    count = min(count, len(ranked))
    return [ranked[(2 * share + 1) * len(ranked) // (2 * count)] for share in range(count)]


def describe_reading(benchmark: Replay, folder: Path) -> dict[str, Any]:
    """Returns what `read_mix` needs, as plain values. A tokenizer or processor is copied into the export's folder."""
    model_input = benchmark.source.model_input
    reading: dict[str, Any] = {
        "names": [spec.name for spec in benchmark.samples.model.inputs],
        "batch_sizes": list(benchmark.source.batch_sizes),
    }
    try:
        preparation = model_input.preparation()
    except DataError:  # Only saved tensors can be its input.
        return reading
    options = benchmark.config.model
    if isinstance(preparation, PlainPictures):
        reading["pictures"] = asdict(preparation)
    elif isinstance(preparation, PlainRecordings):
        reading["recordings"] = asdict(preparation)
    elif isinstance(options, HfModel):
        copy_processor(options, folder)
        reading["hf"] = {
            "options": hf_options(options),
            "sides": tuple(model_input.typed_sides),
            "is_whole_input": bool(model_input.model.example),  # or else only the pixels of an image classifier
        }
    return reading


def real_texts(benchmark: Replay) -> dict[str, Any] | None:
    """Returns some requests of the replayed text file, and the folder of their model. None for any other input."""
    config = benchmark.config
    path = config.verify.input
    is_text = "input_ids" in [spec.name for spec in benchmark.samples.model.inputs[:1]]
    if not (isinstance(config.model, HfModel) and is_text and path) or is_saved_file(path) or Path(path).is_dir():
        return None
    from bench_runner.models.sources.hf.loading import folder_of
    from bench_runner.models.sources.hf.raw_inputs import lines_of

    lines = lines_of(path)
    requests = [
        [lines[index] for index in request] for request in requests_of(len(lines), benchmark.source.batch_sizes)
    ]
    requests.sort(key=lambda texts: sum(map(len, texts)))
    return {"requests": some_of(requests, _TEXT_REQUESTS), "source": str(folder_of(config.model))}


def read_mix(path: str, saved: dict[str, Any], folder: Path, original: Callable[[], nn.Module]) -> list[Inputs]:
    """Returns the calls of the input at `path`, in requests like the claim's. `original` loads the model."""
    reading = saved["reading"]
    _, like = saved["claim"][0]
    if not is_saved_file(path):
        calls = calls_in_file(path, _preparation(path, reading, folder, original), reading["batch_sizes"])
        return [_flat(path, call, reading["names"], like) for call in calls]
    value = read_example(path, is_trusted=False)
    if may_be_calls(value) and len(tensors_within(value[0])) >= len(like):
        return [_flat(path, call, reading["names"], like) for call in value]
    batch = _flat(path, value, reading["names"], like)
    requests = requests_of(batch_size_of(batch), reading["batch_sizes"])
    return [tuple(with_batch_size(batch, len(items), items[0])) for items in requests]


def _preparation(path: str, reading: dict[str, Any], folder: Path, original: Callable[[], Any]) -> Preparation:
    if "pictures" in reading:
        fields = reading["pictures"]
        return PlainPictures(**fields | {"preprocessing": Preprocessing(**fields["preprocessing"])})
    if "recordings" in reading:
        return PlainRecordings(**reading["recordings"])
    if "hf" in reading:
        from bench_runner.models.sources.hf.inputs import ProcessedInput
        from bench_runner.models.sources.hf.requests import preparation_of

        about = reading["hf"]
        options = HfModel(**about["options"] | {"name": str(folder / layout.PROCESSOR)})
        source = None
        if about["is_whole_input"]:
            source = ProcessedInput(original().inner, options, folder / layout.PROCESSOR, [])
        processor = preparation_of(source, options, about["sides"], is_default_size=True)
        if processor:
            return processor
    raise DataError(f"This model does not take {path}. Give its calls as a list, saved with torch.save.")


def _flat(path: str, call: Any, names: Sequence[str | None], like: Inputs) -> Inputs:
    """Returns a call's tensors. Raises unless they differ from the claim's only in their sizes and values."""
    if isinstance(call, Mapping) and all(name in call for name in names):
        call = [call[name] for name in names]
    tensors = tensors_within(call)[: len(like)]
    if [(x.dim(), x.is_floating_point()) for x in tensors] != [(x.dim(), x.is_floating_point()) for x in like]:
        given, wanted = (", ".join(f"{x.dtype} {list(x.shape)}" for x in inputs) for inputs in (tensors, like))
        raise DataError(f"A call in {path} has {given or 'no tensor'}, and the model takes calls like {wanted}.")
    return tuple(x.to(example.dtype) for x, example in zip(tensors, like, strict=True))
