"""Reads an image file for a model."""

import numpy
import torch
from torch import Tensor

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def read_image(path: str, channels: int, height: int, width: int) -> Tensor:
    """Resized and normalised, as (channels, height, width)."""
    from PIL import Image, ImageOps

    if channels not in (1, 3):
        raise ValueError(f"{path} cannot be the input of a model with {channels} channels.")
    try:
        with Image.open(path) as file:
            upright = ImageOps.exif_transpose(file)
            if upright.mode.startswith("I;16"):  # Converting would clip it, not scale it.
                upright = Image.fromarray((numpy.asarray(upright) >> 8).astype(numpy.uint8))
            resized = upright.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    except OSError as error:
        raise ValueError(f"{path} cannot be read as an image. ({error})") from None
    pixels = torch.from_numpy(numpy.array(resized)).float() / 255
    normalised = ((pixels - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)).permute(2, 0, 1)
    return normalised if channels == 3 else normalised.mean(0, keepdim=True)
