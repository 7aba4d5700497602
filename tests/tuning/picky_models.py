"""Models that take only some sizes."""

from torch import nn


class Normalised(nn.Sequential):
    """Cannot train on a batch of one, and fails above 5 as a kernel with 32-bit indices does."""

    def __init__(self):
        super().__init__(nn.Linear(64, 64), nn.BatchNorm1d(64))

    def forward(self, x):
        if len(x) > 5:
            raise RuntimeError("Expected canUse32BitIndexMath(input) to be true, but got false.")
        return super().forward(x)
