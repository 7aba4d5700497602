"""Makes requests of a text file's lines, of pictures or of recordings."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from bench_runner.benchmarks.real_calls.preparation import Preparation
from bench_runner.benchmarks.real_calls.sample import PendingCall, RealCall, RealCalls, requests_of, sample_of
from bench_runner.config.folder_sample import files_in_order
from bench_runner.config.listing import list_folder
from bench_runner.data.left_out import left_out, names_with_suffix
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.images import crops, decoding
from bench_runner.models.sources.hf.raw_inputs import lines_of
from bench_runner.portable import audio_file
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.streams import resample
from bench_runner.status import DataError

Flatten = Callable[[Any], RealCall]  # turns what a preparation returns into a call
_VIEWS = 16  # of a lone picture
_LEAST_VIEW = 0.35  # of its area


@dataclass(frozen=True)
class Item:
    """A text, a picture or a recording, which is read only when it is needed."""

    read: Callable[[], Any]
    sides: tuple[float, ...]  # its length, or its pixels, width, height and aspect
    file: str | None = None  # that it is the whole of
    reference: str | None = None  # its true text


def calls_in_file(path: str, preparation: Preparation, batch_sizes: Sequence[int]) -> list[Any]:
    """Returns the calls that a replay of this file or folder times, as the preparation gives them."""
    prepared: dict[int, Any] = {}

    def flatten(call: Any) -> RealCall:
        tensors = tuple(tensors_within(call))
        prepared[id(tensors)] = call
        return RealCall(tensors, batch_size_of(tensors))

    real = file_calls(path, preparation, batch_sizes, flatten, seed=0)
    return [prepared[id(call.tensors)] for call in real.timed]


def file_calls(
    path: str, preparation: Preparation, batch_sizes: Sequence[int], flatten: Flatten, seed: int
) -> RealCalls:
    """Returns the calls of a text file, of a picture or a recording, or of a folder of those."""
    warnings: list[str] = []
    items = items_in(path, preparation, seed, warnings)
    real = item_calls(items, preparation, batch_sizes, flatten)
    real.warnings += warnings
    if preparation.modality == "image" and len(items) == 1:
        views = _views(items[0], seed)
        real.spare = item_calls(views, preparation, batch_sizes, flatten).calls
    return real


def items_in(path: str, preparation: Preparation, seed: int, warnings: list[str]) -> list[Item]:
    """Returns a text file's lines, or the pictures or recordings of a file or a folder."""
    if preparation.modality == "text":
        if Path(path).is_dir():
            raise DataError(f"This model takes text, and {path} is a folder. Give a file with one item on each line.")
        return [Item(partial(str, line), (len(line),)) for line in lines_of(path)]
    if preparation.modality == "image":
        files = _files(path, decoding.SUFFIXES, "pictures", seed, warnings)
        return [_picture(file, preparation.channels) for file in files]
    files = _files(path, audio_file.SUFFIXES, "recordings", seed, warnings)
    return [piece for file in files for piece in _pieces(file, preparation)]


def item_calls(
    items: Sequence[Item], preparation: Preparation, batch_sizes: Sequence[int], flatten: Flatten
) -> RealCalls:
    """Returns the calls of requests that take these items in their order."""
    preparation.prepare([items[0].read()])  # The first use loads the tokenizer or processor.

    def load(request: list[Item]) -> RealCall:
        raw = [item.read() for item in request]
        start = time.perf_counter()
        prepared = preparation.prepare(raw)
        preparation_s = time.perf_counter() - start
        audio_s = 0.0
        if preparation.modality == "audio" and preparation.sample_rate:
            audio_s = sum(item.sides[0] for item in request) / preparation.sample_rate
        call = flatten(prepared)
        references = tuple(item.reference for item in request)
        return RealCall(call.tensors, len(request), call.form, preparation_s, audio_s, references=references)

    requests = [[items[index] for index in indices] for indices in requests_of(len(items), batch_sizes)]
    real = sample_of([PendingCall(partial(load, request), _extents(request)) for request in requests])
    if len(items) < batch_sizes[0]:
        real.warnings.append(f"There are too few items for a batch of {batch_sizes[0]}, so they are repeated.")
    elif max(map(len, requests)) < max(batch_sizes):
        real.warnings.append(f"There are too few items for a request of {max(batch_sizes)}.")
    return real


def _extents(request: list[Item]) -> tuple[float, ...]:
    """A request is padded to its largest item."""
    sides = [max(values) for values in zip(*(item.sides for item in request), strict=True)]
    return len(request) * sides[0], len(request), *sides


def _files(path: str, suffixes: tuple[str, ...], kind: str, seed: int, warnings: list[str]) -> list[str]:
    """Returns a folder's files in a seeded order that their names have no part in, or else the one file."""
    folder = Path(path)
    if not folder.is_dir():
        return [path]
    files = [str(file) for file in files_in_order(folder) if file.suffix.lower() in suffixes]
    if not files:
        raise DataError(f"{path} holds no {kind}, which this model takes. Their names end in {', '.join(suffixes)}.")
    listing = list_folder(folder, with_dotted=True)
    used = set(names_with_suffix(listing, suffixes))
    warnings += left_out(listing, suffixes, used=used, within=("",), why="")
    random.Random(seed).shuffle(files)
    return files


def _picture(file: str, channels: int) -> Item:
    """Reads only the header, since a sample may not take the picture."""
    from PIL import Image

    read = partial(decoding.decode, file, file, channels)
    try:
        with Image.open(file) as picture:
            width, height = picture.size
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        width, height = read().size  # which says what is wrong with it
    return Item(read, (width * height, width, height, width / height), file)


def _views(item: Item, seed: int) -> list[Item]:
    """Returns random crops of a picture, each at the picture's own size."""
    from PIL import Image

    picture = item.read()
    chance = random.Random(seed)
    boxes = [crops.random_box(picture.size, picture.size, _LEAST_VIEW, chance) for _ in range(_VIEWS)]
    return [Item(partial(picture.resize, picture.size, Image.Resampling.BILINEAR, box), item.sides) for box in boxes]


def _pieces(file: str, preparation: Preparation) -> list[Item]:
    """Returns a recording whole or, if it is longer than the model takes, in as many whole pieces as it holds.

    Each is resampled to the model's rate.
    """
    rate = preparation.sample_rate
    assert rate is not None
    file_rate, _ = audio_file.rate_and_channels(file)
    total = audio_file.length_of(file, file_rate)
    length = total
    if preparation.most_samples:
        length = min(total, math.ceil(preparation.most_samples * file_rate / rate))
    samples = min(math.ceil(length * rate / file_rate), preparation.most_samples or math.inf)

    def read(start: int) -> Tensor:
        piece = audio_file.read_audio(file, file_rate, preparation.channels, length, start=start, total=total)
        return resample(piece, file_rate, rate)[..., : preparation.most_samples]

    if length == total:
        return [Item(partial(read, 0), (samples,), file)]
    return [Item(partial(read, start), (samples,)) for start in range(0, total - length + 1, length)]
