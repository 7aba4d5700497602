"""The input that outputs are verified on: a real file, or noise that tracing and compiling have not seen."""

import math

import torch
from torch import Tensor

from bench_runner.data.image_file import read_image
from bench_runner.models.model import Model
from bench_runner.portable.audio_file import read_audio
from bench_runner.specs.data import DataSpec


def batch_from_file(path: str, shape: torch.Size, model: Model, data: DataSpec, place: float) -> Tensor:
    """`place`, from 0 to 1, chooses the part of a track or the view of a picture."""
    if model.audio and len(shape) in (2, 3):
        batch_size, channels, length = shape[0], math.prod(shape[1:-1]), shape[-1]
        track, needed = read_audio(path, model.audio.sample_rate, channels), batch_size * length
        if track.shape[-1] < needed:
            track = track.repeat(1, math.ceil(needed / track.shape[-1]))
        start = int((track.shape[-1] - needed) * place)
        chunks = track[:, start : start + needed].reshape(channels, batch_size, length)
        return chunks.transpose(0, 1).contiguous().view(shape)
    if len(shape) == 4:
        picture = read_image(path, shape[1], shape[2], shape[3], as_the_model_takes(data, model))
        # Moved along for each item, since a batch of equal items has no statistics to normalise by.
        return torch.stack(
            [picture.roll(int((index + place - 0.5) * shape[3] / shape[0]), -1) for index in range(shape[0])]
        )
    raise ValueError(
        f"verify.input needs an audio or image model, or a text model of model=hf, and this one's input has shape "
        f"{list(shape)}. Give real input with model.example."
    )


def as_the_model_takes(data: DataSpec, model: Model) -> DataSpec:
    """With the normalisation of the model's own processor, unless the user has set another."""
    usual = DataSpec(source=data.source)
    if not model.normalisation or (data.mean, data.std) != (usual.mean, usual.std):
        return data
    return data.model_copy(update=dict(zip(("mean", "std"), model.normalisation, strict=True)))
