import functools

import torch

GAIN = 3


@functools.lru_cache
def ramp(length):
    return torch.arange(length) * GAIN
