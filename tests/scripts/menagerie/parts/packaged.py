from dataclasses import dataclass

import torch
from torch import nn

from . import tables


@dataclass
class Output:
    values: torch.Tensor


class Packaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.names = {"one", "two", "three", "four"}

    def forward(self, x):
        from .late import twice

        return Output(twice(self.layer(x)) * len(self.names) + tables.ramp(4))
