"""Demucs' augmentations, on a batch of stems of shape (batch, sources, channels, time), on its device.

Each draws for every source of every item on its own, and none waits for the device.
"""

import math

import torch
from torch import Tensor

_LEAST_SCALE = 0.25
_MOST_SCALE = 1.25
_REMIX_GROUP = 4


def augment(stems: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Applies all augmentations in Demucs' order, and returns `length` samples of each source."""
    stems = shift(stems, length, generator)
    stems = flip_channels(stems, generator)
    stems = flip_sign(stems, generator)
    stems = scale(stems, generator)
    return remix(stems, generator)


def _uniform(stems: Tensor, generator: torch.Generator) -> Tensor:
    """A random number from 0 to 1 for each source of each item."""
    return torch.rand(*stems.shape[:2], 1, 1, generator=generator, device=stems.device)


def shift(stems: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Keeps `length` samples of each source, from a random start."""
    spare = stems.shape[-1] - length
    if spare <= 0:
        return stems
    starts = (_uniform(stems, generator) * spare).long()
    indices = starts + torch.arange(length, device=stems.device)
    return stems.gather(3, indices.expand(-1, -1, stems.shape[2], -1))


def flip_channels(stems: Tensor, generator: torch.Generator) -> Tensor:
    """Swaps left and right in about half of the sources, if they are stereo."""
    if stems.shape[2] != 2:
        return stems
    return torch.where(_uniform(stems, generator) < 0.5, stems.flip(2), stems)


def flip_sign(stems: Tensor, generator: torch.Generator) -> Tensor:
    return stems * torch.where(_uniform(stems, generator) < 0.5, -1.0, 1.0)


def scale(stems: Tensor, generator: torch.Generator) -> Tensor:
    return stems * (_LEAST_SCALE + (_MOST_SCALE - _LEAST_SCALE) * _uniform(stems, generator))


def remix(stems: Tensor, generator: torch.Generator) -> Tensor:
    """Shuffles each source among up to four items, so that the mixes do not depend on the number of ranks."""
    group_size = math.gcd(len(stems), _REMIX_GROUP)
    groups = stems.unflatten(0, (-1, group_size))
    order = _uniform(stems, generator).unflatten(0, (-1, group_size)).argsort(1)
    return groups.gather(1, order.expand_as(groups)).flatten(0, 1)
