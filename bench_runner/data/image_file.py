"""Turns pixels into a model's input."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor

from bench_runner.models.images.decoding import decode
from bench_runner.models.images.preprocessing import RESAMPLING, Preprocessing

if TYPE_CHECKING:
    from PIL.Image import Image


def pixels_of(image: "Image") -> Tensor:
    """An image's 8-bit pixels, as (channels, height, width)."""
    return torch.from_numpy(numpy.atleast_3d(numpy.array(image))).permute(2, 0, 1)


class Normaliser:
    """Turns 8-bit pixels into floats, for one image or a batch."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device | None = None) -> None:
        self._mean = torch.tensor(preprocessing.mean, device=device).view(-1, 1, 1) * 255.0
        self._std = torch.tensor(preprocessing.std, device=device).view(-1, 1, 1) * 255.0
        self._is_bgr = preprocessing.is_bgr

    def __call__(self, pixels: Tensor) -> Tensor:
        mean = self._mean
        std = self._std
        if pixels.shape[-3] != len(mean):  # as for a grey image
            mean = mean.mean()
            std = std.mean()
        if self._is_bgr:
            pixels = pixels.flip(-3)
        return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def centre_view(image: "Image", size: tuple[int, int], preprocessing: Preprocessing) -> "Image":
    """What a model is shown in evaluation: the image resized, and cropped to `size`, a width and a height.

    Both happen in one step, which resizes only the part that the crop keeps.
    """
    width, height = size
    resized_width = max(width, int(width / preprocessing.centre_share))
    resized_height = max(height, int(height / preprocessing.centre_share))
    if preprocessing.keeps_aspect:
        if image.width * resized_height > image.height * resized_width:
            resized_width = int(image.width * resized_height / image.height)
        else:
            resized_height = int(image.height * resized_width / image.width)
    left = (resized_width - width) // 2
    top = (resized_height - height) // 2
    x_scale = image.width / resized_width
    y_scale = image.height / resized_height
    box = (
        left * x_scale,
        top * y_scale,
        min(image.width, (left + width) * x_scale),
        min(image.height, (top + height) * y_scale),
    )
    return image.resize(size, RESAMPLING.index(preprocessing.resampling), box)


def read_image(path: str, shape: Sequence[int], preprocessing: Preprocessing) -> Tensor:
    """An image file as a model's input in evaluation. `shape` has the channels, the height and the width."""
    view = centre_view(decode(path, path, shape[0]), (shape[2], shape[1]), preprocessing)
    return Normaliser(preprocessing)(pixels_of(view))
