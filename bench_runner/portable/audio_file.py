"""Reads an audio file, or a part of one, for a model."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.portable.mp3_frames import count_frames
from bench_runner.status import DataError

# Of two files of one name, the first kind is used.
SUFFIXES = (".wav", ".flac", ".aif", ".aiff", ".ogg", ".mp3", ".opus")

_NO_LENGTH = 2**63 - 1  # what libsndfile reports for a FLAC file that was written to a pipe
BLOCK = 2**16
# libsndfile reads a file that is cut short as a shorter one, and says so only in its log.
_SIZES = re.compile(r"^ *(?:data|SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_OGG_WITHOUT_END = "Last page lacks an end-of-stream bit"
# What a program that writes to a pipe puts in place of the size: about 2 or 4 GiB.
_OPEN_SIZES = (range(0x7F000000, 0x80000100), range(0xFFFF0000, 2**32))


@cache
def _file_class() -> Any:
    import soundfile

    class ForwardFile(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """False, so that soundfile does not seek after each read. That fails where a file states no length."""
            return False

    return ForwardFile


def _cut_short(path: str) -> DataError:
    return DataError(f"{path} is cut short: it ends before its header says. Copy it again, or convert what is left.")


def _is_cut_short(log: str) -> bool:
    """Whether libsndfile's log shows that the file ends early."""
    if _OGG_WITHOUT_END in log:
        return True
    for stated, actual in _SIZES.findall(log):
        is_placeholder = any(int(stated) in sizes for sizes in _OPEN_SIZES)
        if int(stated) > int(actual) + 1 and not is_placeholder:  # One byte may be the padding of an odd size.
            return True
    return False


@cache
def _check_frames(path: str, changed_ns: int) -> None:
    """Refuses an MP3 file that is joined or cut. `changed_ns` is part of the cache's key."""
    frames = count_frames(path)
    if frames.is_joined:
        raise DataError(f"{path} is several MP3 files in a row. Join them with ffmpeg or an audio editor.")
    if frames.is_cut_short:
        raise _cut_short(path)


@contextmanager
def _opened(path: str, sample_rate: int | None) -> Iterator[Any]:
    import soundfile

    try:
        with _file_class()(os.fsencode(path)) as file:
            if sample_rate and file.samplerate != sample_rate:
                raise DataError(
                    f"{path} has {file.samplerate} samples a second, and the model takes {sample_rate}. Resample it."
                )
            if _is_cut_short(file.extra_info):
                raise _cut_short(path)
            if file.format == "MP3":
                _check_frames(path, Path(path).stat().st_ctime_ns)
            if not file.frames:
                raise DataError(f"{path} holds no samples.")
            yield file
    except soundfile.SoundFileError as error:
        raise DataError(f"{path} cannot be read as audio. Copy it again, or convert it to WAV. ({error})") from None


def _reaches_its_end(file: Any) -> bool:
    with suppress(RuntimeError):  # which libsndfile's errors are
        return bool(file.seek(file.frames - 1) == file.frames - 1 and len(file.read(1)))
    return False


def length_of(path: str, sample_rate: int) -> int:
    """The file's length in samples. If the header has none, or in MP3 a wrong guess, the file is decoded to count."""
    with _opened(path, sample_rate) as file:
        if file.frames != _NO_LENGTH and (file.format != "MP3" or _reaches_its_end(file)):
            return int(file.frames)
    with _opened(path, sample_rate) as file:
        length = 0
        while count := len(file.read(BLOCK, dtype="float32")):
            length += count
    if not length:
        raise DataError(f"{path} holds no samples.")
    return length


def read_audio(
    path: str, sample_rate: int, channels: int, length: int | None = None, start: int = 0, total: int | None = None
) -> Tensor:
    """Up to `length` samples, as (channels, time), in memory that numpy owns. `total` is the file's, if known."""
    left = max(0, (total or length_of(path, sample_rate)) - start)
    count = min(length or left, left)
    with _opened(path, sample_rate) as file:
        if start and count:
            file.seek(start)
        samples = file.read(count, dtype="float32", always_2d=True)
    if len(samples) < count:
        raise _cut_short(path)
    return _with_channels(samples, channels, path)


def read_blocks(path: str, sample_rate: int, channels: int, length: int) -> Iterator[Tensor]:
    """The first `length` samples, as `read_audio` gives them."""
    with _opened(path, sample_rate) as file:
        for start in range(0, length, BLOCK):
            count = min(BLOCK, length - start)
            samples = file.read(count, dtype="float32", always_2d=True)
            if len(samples) < count:
                raise _cut_short(path)
            yield _with_channels(samples, channels, path)


def _with_channels(samples: numpy.ndarray, channels: int, path: str) -> Tensor:
    if channels == 1:
        samples = samples.mean(axis=1, keepdims=True)
    elif samples.shape[1] not in (1, channels):
        raise DataError(f"{path} has {samples.shape[1]} channels, and the model takes {channels}. Mix it down.")
    return torch.from_numpy(numpy.broadcast_to(samples.T, (channels, len(samples))).copy())


def rate_and_channels(path: str) -> tuple[int, int]:
    with _opened(path, None) as file:
        return file.samplerate, file.channels
