"""What a processor is given: text, sound or pictures, made up or from `verify.input`."""

import mimetypes
import random
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy

from bench_runner.core.limits import MAX_TEXT_BYTES
from bench_runner.core.text_file import text_of
from bench_runner.models import crops
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.pictures import decode
from bench_runner.models.tasks import AUDIO_LEVEL
from bench_runner.portable.audio_file import read_audio
from bench_runner.status import DataError

_LEAST_VIEW = 0.35  # of a picture's area


def texts(path: str, asked: InputRequest) -> list[str]:
    """Each line is an item."""
    with Path(path).open("rb") as file:
        raw = file.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise DataError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Give a part of it.")
    if "\0" in (text := text_of(raw)) or (mimetypes.guess_type(path)[0] or "").startswith(("audio", "image")):
        raise DataError(f"This model takes text, and {path} holds none. Give a file with one item on each line.")
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    if not (own := lines if asked.half is None else lines[asked.half :: 2]):
        raise DataError(f"{path} needs {'a line' if asked.half is None else 'two lines or more'} of text.")
    first = (asked.call - 1) * asked.batch_size % len(own)
    return list(islice(cycle(own), first, first + asked.batch_size))


def sounds(asked: InputRequest, sample_rate: int) -> list[numpy.ndarray]:
    (length,), chance = asked.sides, numpy.random.default_rng([asked.seed, asked.call])
    if not asked.file:
        return list(AUDIO_LEVEL * chance.standard_normal((asked.batch_size, length), numpy.float32))
    whole = read_audio(asked.file, sample_rate, 1)[0].numpy()
    whole = whole if asked.half is None else numpy.array_split(whole, 2)[asked.half]
    whole = numpy.resize(whole, max(length, len(whole)))
    return [whole[start : start + length] for start in chance.integers(len(whole) - length + 1, size=asked.batch_size)]


def pictures(asked: InputRequest, size: tuple[int, int], channels: int) -> list[Any]:
    """`size` is the width and the height."""
    from PIL import Image

    if not asked.file:
        noise = numpy.random.default_rng([asked.seed, asked.call])
        pixels = noise.integers(256, size=(asked.batch_size, size[1], size[0], 3), dtype=numpy.uint8)
        return [Image.fromarray(one).convert("RGB" if channels == 3 else "L") for one in pixels]
    picture, chance = decode(asked.file, asked.file, channels), random.Random(f"{asked.seed} {asked.call} {asked.half}")
    boxes = (crops.random_box(picture.size, size, _LEAST_VIEW, chance) for _ in range(asked.batch_size))
    return [picture.resize(size, Image.Resampling.BILINEAR, box) for box in boxes]
