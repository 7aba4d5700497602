"""Turns pixels into a model's input."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor

from bench_runner.files.pictures import decode
from bench_runner.specs.data import DataSpec

if TYPE_CHECKING:
    from PIL.Image import Image


def pixels_of(image: "Image") -> Tensor:
    """8 bits, as (channels, height, width)."""
    return torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1)


class Normaliser:
    """Turns 8-bit pixels into floats, for one image or a batch."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device | None = None) -> None:
        self._mean, self._std = (torch.tensor(values, device=device).view(3, 1, 1) * 255 for values in (mean, std))

    def __call__(self, pixels: Tensor) -> Tensor:
        mean, std = (self._mean, self._std) if pixels.shape[-3] == 3 else (self._mean.mean(), self._std.mean())
        return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def read_image(path: str, channels: int, height: int, width: int, data: DataSpec) -> Tensor:
    """Resized and normalised, as (channels, height, width)."""
    from PIL import Image

    resized = decode(path, path, channels).resize((width, height), Image.Resampling.BILINEAR)
    return Normaliser(data.mean, data.std)(pixels_of(resized))
