"""Reads an audio file, or a part of one, for a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.data.items import DataError

SUFFIXES = (".wav", ".flac", ".aif", ".aiff", ".ogg", ".mp3")  # Of two files of one name, the first kind is used.


@contextmanager
def _opened(path: str, sample_rate: int) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(path) as file:
            if file.samplerate != sample_rate:
                raise DataError(
                    f"{path} has {file.samplerate} samples a second, and the model takes {sample_rate}. Resample it."
                )
            if not file.frames:
                raise DataError(f"{path} holds no samples.")
            yield file
    except soundfile.SoundFileError as error:
        raise DataError(f"{path} cannot be read as audio. Convert it to WAV or FLAC. ({error})") from None


def length_of(path: str, sample_rate: int) -> int:
    with _opened(path, sample_rate) as file:
        return int(file.frames)


def read_audio(path: str, sample_rate: int, channels: int, length: int | None = None, start: int = 0) -> Tensor:
    """Up to `length` samples, as (channels, time), in memory that numpy owns."""
    with _opened(path, sample_rate) as file:
        file.seek(min(start, file.frames))
        samples = file.read(length or -1, dtype="float32", always_2d=True)
    if channels == 1:
        samples = samples.mean(axis=1, keepdims=True)
    elif samples.shape[1] not in (1, channels):
        raise DataError(f"{path} has {samples.shape[1]} channels, and the model takes {channels}. Mix it down.")
    return torch.from_numpy(numpy.broadcast_to(samples.T, (channels, len(samples))).copy())
