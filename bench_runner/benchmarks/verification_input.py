"""The input that outputs are verified on: a real file, or noise that tracing and compiling have not seen."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.config.config import Config
from bench_runner.core.targets import is_saved_file
from bench_runner.data.image_file import read_image
from bench_runner.data.spec import DataSpec
from bench_runner.models.examples.resizing import batch_size_of, jittered, with_batch_size
from bench_runner.models.examples.saved import read_example
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.model import Model
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.audio_file import read_audio
from bench_runner.status import DataError

# Calls to verify on. The first is on the input that the mode was built on and is not compared. By the last, every mode
# has its final form.
VERIFIED_CALLS = 4


@dataclass(frozen=True)
class CheckInputs:
    """Makes inputs of the example's shapes with other values: from `verify.input`, the model's example, or noise."""

    config: Config
    model: Model
    example: Inputs  # the timed input
    batch_size: int
    sides: tuple[int, ...]  # of the chunk
    place: Callable[[Tensor], Tensor]  # puts a tensor on the device, in the experiment's precision and layout

    def for_call(self, call: int) -> Inputs:
        """Returns the input of the call with that number, which is at least 1."""
        model = self.model
        path = self.config.verify.input
        if path and is_saved_file(path):
            saved = saved_tensors(path, [spec.name for spec in model.inputs])
            return self._completed(batch_from_tensors(path, saved, self.example, call))
        if model.sampler:
            tensors = model.sampler.for_call(call, self.config.input_seed, path)
            if path and not model.sampler.source.reads_files:
                tensors[0] = self._from_file(path, tensors[0].shape, call)
            return tuple(map(self.place, tensors))
        generator = torch.Generator().manual_seed(self.config.input_seed + call)
        tensors = [model.make_tensor(spec, self.batch_size, self.sides, generator) for spec in model.inputs]
        if path:
            tensors[0] = self._from_file(path, tensors[0].shape, call)
        return self._completed(tensors)

    def _from_file(self, path: str, shape: torch.Size, call: int) -> Tensor:
        position = call / VERIFIED_CALLS
        if call > VERIFIED_CALLS:  # Multiples of the golden ratio spread evenly, however many there are.
            position = call * (1 + math.sqrt(5)) / 2 % 1
        return batch_from_file(path, shape, self.model, self.config.data, position)

    def _completed(self, tensors: Sequence[Tensor]) -> Inputs:
        """Returns the tensors on the device, followed by the example's further ones, such as a target."""
        further = (x.clone() for x in self.example[len(tensors) :])
        return (*map(self.place, tensors), *further)


def batch_from_file(path: str, shape: torch.Size, model: Model, data: DataSpec, position: float) -> Tensor:
    """Returns a batch from a track or a picture. `position`, from 0 to 1, chooses the part or the view."""
    if model.audio and len(shape) in (2, 3):
        return audio_batch(path, shape, model.audio.sample_rate, position)
    if len(shape) == 4:
        picture = read_image(path, shape[1:], preprocessing_for(model, data))
        # Moved along for each item, since a batch of equal items has no statistics to normalise by.
        shifts = [int((index + position - 0.5) * shape[3] / shape[0]) for index in range(shape[0])]
        return torch.stack([picture.roll(shift, -1) for shift in shifts])
    raise ValueError(
        f"verify.input needs an audio or image model, or a text model of model=hf, and this one's input has shape "
        f"{list(shape)}. Give real input with model.example."
    )


def audio_batch(path: str, shape: torch.Size, sample_rate: int, position: float) -> Tensor:
    """Returns consecutive chunks of a track. `position`, from 0 to 1, chooses where they start."""
    batch_size = shape[0]
    channels = math.prod(shape[1:-1])
    length = shape[-1]
    track = read_audio(path, sample_rate, channels)
    needed = batch_size * length
    if track.shape[-1] < needed:
        track = track.repeat(1, math.ceil(needed / track.shape[-1]))
    start = int((track.shape[-1] - needed) * position)
    chunks = track[:, start : start + needed].reshape(channels, batch_size, length)
    return chunks.transpose(0, 1).contiguous().view(shape)


def preprocessing_for(model: Model, data: DataSpec) -> Preprocessing:
    """Returns the model's own preprocessing of pictures, with the changes that the user typed."""
    return (model.preprocessing() or Preprocessing()).with_typed(data)


def saved_tensors(path: str, names: Sequence[str | None], is_trusted: bool = False) -> list[Tensor]:
    """Returns the tensors of a saved input, in the order of `names` if they are saved under those."""
    saved = read_example(path, is_trusted)
    if isinstance(saved, Mapping) and all(name in saved for name in names):
        saved = [saved[name] for name in names]
    return tensors_within(saved)


def batch_from_tensors(path: str, tensors: list[Tensor], like: Sequence[Tensor], call: int) -> list[Tensor]:
    """Returns the saved items in turn, as a batch. Once all were used, their values are changed a little."""
    size = batch_size_of(like)
    batch = with_batch_size(tensors, size, (call - 1) * size)
    if [x.shape for x in batch] != [x.shape for x in like[: len(batch)]]:
        shapes = " and ".join(str(list(x.shape)) for x in like)
        raise DataError(f"{path} holds {[list(x.shape) for x in tensors]}, and the model is measured on {shapes}.")
    if call > 1 and (call - 1) * size >= batch_size_of(tensors):
        generator = torch.Generator().manual_seed(call)
        batch = [jittered(x, generator) for x in batch]
    return [x.to(host_dtype(example)) for x, example in zip(batch, like, strict=False)]


def host_dtype(example: Tensor) -> torch.dtype:
    """Returns the type that an input like the example has before it is cast to the experiment's precision."""
    if example.is_floating_point():
        return torch.float32
    return example.dtype
