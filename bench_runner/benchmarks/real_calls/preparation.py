"""Turns texts, pictures or recordings into a model's arguments, each request at the size that it comes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from bench_runner.data.image_file import Normaliser, centre_view, pixels_of
from bench_runner.models.examples.source import Modality
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.status import DataError


class Preparation(Protocol):
    """A model's tokenizer or processor, or what stands in for one."""

    @property
    def modality(self) -> Modality: ...

    @property
    def channels(self) -> int: ...

    @property
    def sample_rate(self) -> int | None: ...

    @property
    def most_samples(self) -> int | None:
        """The longest recording that the model takes at once, if there is such a length."""

    def prepare(self, items: Sequence[Any]) -> Any:
        """Returns the call for a request of texts, of Pillow images, or of recordings as (channels, time)."""


@dataclass(frozen=True)
class PlainPictures:
    """For a model with no processor: its usual view of a picture, or with no `size` the whole picture."""

    channels: int
    size: tuple[int, int] | None  # the width and the height
    preprocessing: Preprocessing
    modality: Modality = "image"
    sample_rate: int | None = None
    most_samples: int | None = None

    def prepare(self, items: Sequence[Any]) -> Tensor:
        if self.size:
            items = [centre_view(picture, self.size, self.preprocessing) for picture in items]
        if len({picture.size for picture in items}) > 1:
            raise DataError("Pictures of different sizes cannot share a batch. Give chunk_size, or use batch_size=1.")
        return Normaliser(self.preprocessing)(torch.stack([pixels_of(picture) for picture in items]))


@dataclass(frozen=True)
class PlainRecordings:
    """For a model that takes the signal itself. Silence pads a request's recordings to its longest."""

    channels: int
    sample_rate: int | None
    most_samples: int | None
    has_channel_axis: bool
    is_fixed: bool  # whether the model takes only `most_samples`
    modality: Modality = "audio"

    def prepare(self, items: Sequence[Tensor]) -> Tensor:
        length = max(recording.shape[-1] for recording in items)
        if self.is_fixed and self.most_samples:
            length = self.most_samples
        batch = torch.stack([torch.nn.functional.pad(x, (0, length - x.shape[-1])) for x in items])
        if self.has_channel_axis:
            return batch
        return batch[:, 0]
