"""The input that outputs are verified on: a real file, or noise that tracing and compiling have not seen."""

import math

import torch
from torch import Tensor

from bench_runner.data.image_file import read_image
from bench_runner.portable.audio_file import read_audio
from bench_runner.specs.data import DataSpec


def batch_from_file(path: str, shape: torch.Size, sample_rate: int | None, data: DataSpec, place: float) -> Tensor:
    """`place`, from 0 to 1, chooses the part of a track or the view of a picture."""
    if sample_rate and len(shape) == 3:
        batch_size, channels, length = shape
        track, needed = read_audio(path, sample_rate, channels), batch_size * length
        if track.shape[-1] < needed:
            track = track.repeat(1, math.ceil(needed / track.shape[-1]))
        start = int((track.shape[-1] - needed) * place)
        return track[:, start : start + needed].reshape(channels, batch_size, length).transpose(0, 1).contiguous()
    if len(shape) == 4:
        picture = read_image(path, shape[1], shape[2], shape[3], data)
        # Moved along for each item, since a batch of equal items has no statistics to normalise by.
        return torch.stack(
            [picture.roll(int((index + place - 0.5) * shape[3] / shape[0]), -1) for index in range(shape[0])]
        )
    raise ValueError(f"verify.input needs an audio or image model, and this one's input has shape {list(shape)}.")
