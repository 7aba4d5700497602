"""Models that lose a known part of their output in one setting."""

import sys
from pathlib import Path

import torch
from torch import nn


class Colours(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, bias=False)
        nn.init.eye_(self.weight)

    def forward(self, x):
        return super().forward(x.mean((2, 3)))


class NearTies(Colours):
    """Under autocast it is quicker, and calls the darkest reds green, by a small change of their scores."""

    def __init__(self):
        super().__init__()
        sys.path.append(str(Path(__file__).parents[1]))
        import fake_clock  # Only here, since the other models also run in the test's own process.

        self.spend = fake_clock.spend

    def forward(self, x):
        is_rounded = torch.is_autocast_enabled("cpu")
        self.spend(0.01 if is_rounded else 0.03)
        red, green, blue = super().forward(x).float().unbind(1)
        is_near = (red > 1.0) & (red < 1.2)
        return torch.stack([red, torch.where(is_near, red * (1.004 if is_rounded else 0.996), green), blue], 1)


class OffWhenTraced(Colours):
    def forward(self, x):
        return super().forward(x) * (1.005 if torch.jit.is_tracing() else 1)


class LosesTheQuietStem(nn.Module):
    sources = ("loud", "quiet")

    def __init__(self, is_quick):
        super().__init__()
        self.gains = nn.Parameter(torch.tensor([1, 1e-3]))
        self.is_quick = is_quick

    def forward(self, mix):
        return mix[:, None] * (self.gains * torch.tensor([1, 1 - self.is_quick]))[:, None, None]


class LosesTheRareClass(nn.Module):
    """Class 2 has a hundredth of the pixels."""

    def __init__(self, is_quick):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.is_quick = is_quick

    def forward(self, x):
        scores = x * self.gain
        side = x.shape[-1] // 10
        scores[:, 2] = -5
        scores[:, 2, :side, :side] = -5 if self.is_quick else 5
        return scores
