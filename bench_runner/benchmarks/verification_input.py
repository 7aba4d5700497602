"""The input that outputs are verified on: a real file, or noise that tracing and compiling have not seen."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bench_runner.data.image_file import read_image
from bench_runner.data.spec import DataSpec
from bench_runner.models.examples.resizing import items_of, jittered, with_items
from bench_runner.models.examples.saved import read_example
from bench_runner.models.model import Model
from bench_runner.models.preprocessing import Preprocessing
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.audio_file import read_audio
from bench_runner.status import DataError


def batch_from_file(path: str, shape: torch.Size, model: Model, data: DataSpec, place: float) -> Tensor:
    """`place`, from 0 to 1, chooses the part of a track or the view of a picture."""
    if model.audio and len(shape) in (2, 3):
        return audio_batch(path, shape, model.audio.sample_rate, place)
    if len(shape) == 4:
        picture = read_image(path, shape[1:], preprocessing_for(model, data))
        # Moved along for each item, since a batch of equal items has no statistics to normalise by.
        return torch.stack(
            [picture.roll(int((index + place - 0.5) * shape[3] / shape[0]), -1) for index in range(shape[0])]
        )
    raise ValueError(
        f"verify.input needs an audio or image model, or a text model of model=hf, and this one's input has shape "
        f"{list(shape)}. Give real input with model.example."
    )


def audio_batch(path: str, shape: torch.Size, sample_rate: int, place: float) -> Tensor:
    batch_size, channels, length = shape[0], math.prod(shape[1:-1]), shape[-1]
    track, needed = read_audio(path, sample_rate, channels), batch_size * length
    if track.shape[-1] < needed:
        track = track.repeat(1, math.ceil(needed / track.shape[-1]))
    start = int((track.shape[-1] - needed) * place)
    chunks = track[:, start : start + needed].reshape(channels, batch_size, length)
    return chunks.transpose(0, 1).contiguous().view(shape)


def preprocessing_for(model: Model, data: DataSpec) -> Preprocessing:
    return (model.preprocessing() or Preprocessing()).with_typed(data)


def saved_tensors(path: str, names: Sequence[str | None], is_trusted: bool = False) -> list[Tensor]:
    """Those of a saved input, in the order of `names` if they are saved under those."""
    saved = read_example(path, is_trusted)
    if isinstance(saved, Mapping) and all(name in saved for name in names):
        saved = [saved[name] for name in names]
    return tensors_within(saved)


def batch_from_tensors(path: str, tensors: list[Tensor], like: Sequence[Tensor], call: int) -> list[Tensor]:
    """Its items in turn. Once all have been used, their values are changed a little."""
    size = items_of(like)
    batch = with_items(tensors, size, (call - 1) * size)
    if [x.shape for x in batch] != [x.shape for x in like[: len(batch)]]:
        shapes = " and ".join(str(list(x.shape)) for x in like)
        raise DataError(f"{path} holds {[list(x.shape) for x in tensors]}, and the model is measured on {shapes}.")
    if call > 1 and (call - 1) * size >= items_of(tensors):
        generator = torch.Generator().manual_seed(call)
        batch = [jittered(x, generator) for x in batch]
    return [x.to(torch.float32 if own.is_floating_point() else own.dtype) for x, own in zip(batch, like, strict=False)]
