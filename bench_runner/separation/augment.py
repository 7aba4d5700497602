"""Demucs' augmentations, on a batch of stems of shape (batch, sources, channels, time), on its device.

Each draws for every source of every item on its own, and none waits for the device.
"""

import math

import torch
from torch import Tensor

_SCALES = (0.25, 1.25)
_REMIX_GROUP = 4


def _draw(stems: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(*stems.shape[:2], 1, 1, generator=generator, device=stems.device)


def shift(stems: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Keeps `length` samples of each source, from a random start."""
    if (spare := stems.shape[-1] - length) <= 0:
        return stems
    starts = (_draw(stems, generator) * spare).long()
    return stems.gather(3, (starts + torch.arange(length, device=stems.device)).expand(-1, -1, stems.shape[2], -1))


def flip_channels(stems: Tensor, generator: torch.Generator) -> Tensor:
    return torch.where(_draw(stems, generator) < 0.5, stems.flip(2), stems) if stems.shape[2] == 2 else stems


def flip_sign(stems: Tensor, generator: torch.Generator) -> Tensor:
    return stems * torch.where(_draw(stems, generator) < 0.5, -1.0, 1.0)


def scale(stems: Tensor, generator: torch.Generator) -> Tensor:
    return stems * (_SCALES[0] + (_SCALES[1] - _SCALES[0]) * _draw(stems, generator))


def remix(stems: Tensor, generator: torch.Generator) -> Tensor:
    """Shuffles each source among up to four items, so that the mixes do not depend on the number of ranks."""
    size = math.gcd(len(stems), _REMIX_GROUP)
    groups = stems.unflatten(0, (-1, size))
    order = _draw(stems, generator).unflatten(0, (-1, size)).argsort(1)
    return groups.gather(1, order.expand_as(groups)).flatten(0, 1)


def augment(stems: Tensor, length: int, generator: torch.Generator) -> Tensor:
    stems = shift(stems, length, generator)
    for change in (flip_channels, flip_sign, scale, remix):
        stems = change(stems, generator)
    return stems
