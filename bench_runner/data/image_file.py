"""Turns pixels into a model's input."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor

from bench_runner.models.pictures import decode
from bench_runner.models.preprocessing import RESAMPLING, Preprocessing

if TYPE_CHECKING:
    from PIL.Image import Image


def pixels_of(image: "Image") -> Tensor:
    """8 bits, as (channels, height, width)."""
    return torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1)


class Normaliser:
    """Turns 8-bit pixels into floats, for one image or a batch."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device | None = None) -> None:
        pair = preprocessing.mean, preprocessing.std
        self._mean, self._std = (torch.tensor(values, device=device).view(-1, 1, 1) * 255.0 for values in pair)
        self._is_bgr = preprocessing.is_bgr

    def __call__(self, pixels: Tensor) -> Tensor:
        fits = pixels.shape[-3] == len(self._mean)
        mean, std = (self._mean, self._std) if fits else (self._mean.mean(), self._std.mean())
        pixels = pixels.flip(-3) if self._is_bgr else pixels
        return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def centre_view(image: "Image", size: tuple[int, int], preprocessing: Preprocessing) -> "Image":
    """What a model is shown in evaluation. `size` is the width and the height."""
    width, height = (max(side, int(side / preprocessing.centre_share)) for side in size)
    if preprocessing.keeps_aspect:
        if image.width * height > image.height * width:
            width = int(image.width * height / image.height)
        else:
            height = int(image.height * width / image.width)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    across, down = image.width / width, image.height / height
    box = (
        left * across,
        top * down,
        min(image.width, (left + size[0]) * across),
        min(image.height, (top + size[1]) * down),
    )
    return image.resize(size, RESAMPLING.index(preprocessing.resampling), box)


def read_image(path: str, shape: Sequence[int], preprocessing: Preprocessing) -> Tensor:
    """In that shape: channels, height and width."""
    view = centre_view(decode(path, path, shape[0]), (shape[2], shape[1]), preprocessing)
    return Normaliser(preprocessing)(pixels_of(view))
