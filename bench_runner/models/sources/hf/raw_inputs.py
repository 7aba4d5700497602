"""What a processor is given: text, sound or pictures, synthetic or from `verify.input`."""

import mimetypes
import random
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy

from bench_runner.core.limits import MAX_TEXT_BYTES
from bench_runner.core.text_file import text_of
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.images import crops
from bench_runner.models.images.decoding import decode, with_channels
from bench_runner.models.tasks import AUDIO_LEVEL
from bench_runner.portable.audio_file import read_audio
from bench_runner.status import DataError

_LEAST_VIEW = 0.35  # of a picture's area


def lines_of(path: str) -> list[str]:
    """The lines of a text file that are not blank."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise DataError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Give a part of it.")
    text = text_of(content)
    if "\0" in text or (mimetypes.guess_type(path)[0] or "").startswith(("audio", "image")):
        raise DataError(f"This model takes text, and {path} holds none. Give a file with one item on each line.")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        raise DataError(f"{path} needs a line of text.")
    return lines


def texts(path: str, request: InputRequest) -> list[str]:
    """A batch of a text file's lines. Each call gets the next ones."""
    lines = lines_of(path)
    if request.half is not None:
        lines = lines[request.half :: 2]
    if not lines:
        raise DataError(f"{path} needs two lines or more of text.")
    first = (request.call - 1) * request.batch_size % len(lines)
    return list(islice(cycle(lines), first, first + request.batch_size))


def sounds(request: InputRequest, sample_rate: int) -> list[numpy.ndarray]:
    """A batch of mono waveforms: noise, or random excerpts of the request's file."""
    (length,) = request.sides
    rng = numpy.random.default_rng([request.seed, request.call])
    if not request.file:
        return list(AUDIO_LEVEL * rng.standard_normal((request.batch_size, length), numpy.float32))
    signal = read_audio(request.file, sample_rate, 1)[0].numpy()
    if request.half is not None:
        signal = numpy.array_split(signal, 2)[request.half]
    signal = numpy.resize(signal, max(length, len(signal)))  # A short file is repeated.
    starts = rng.integers(len(signal) - length + 1, size=request.batch_size)
    return [signal[start : start + length] for start in starts]


def pictures(request: InputRequest, size: tuple[int, int], channels: int) -> list[Any]:
    """A batch of Pillow images of that width and height: noise, or random crops of the request's file."""
    from PIL import Image

    if not request.file:
        width, height = size
        noise = numpy.random.default_rng([request.seed, request.call])
        batch = noise.integers(256, size=(request.batch_size, height, width, 3), dtype=numpy.uint8)
        return [with_channels(Image.fromarray(pixels), channels) for pixels in batch]
    picture = decode(request.file, request.file, channels)
    rng = random.Random(f"{request.seed} {request.call} {request.half}")
    boxes = [crops.random_box(picture.size, size, _LEAST_VIEW, rng) for _ in range(request.batch_size)]
    return [picture.resize(size, Image.Resampling.BILINEAR, box) for box in boxes]
