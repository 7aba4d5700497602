"""Models for searches whose right answer is known. Their time passes on the fake clock."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[1]))
from fake_clock import spend


class Shortcut(nn.Module):
    """Each level is faster and further off. A call has a fixed cost, and a batch above 4 spills the cache."""

    def __init__(self, level=0, wrong_above=None):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.level = level
        self.wrong_above = wrong_above

    def forward(self, x):
        if self.level == 2 and Path("interrupt").exists():
            pid = int(Path("interrupt").read_text())
            Path("interrupt").unlink()
            os.kill(pid, signal.SIGINT)
        spend((0.02 + 0.01 * len(x) * (3 if len(x) > 4 else 1)) / (1 + self.level))
        error = [0, 1e-4, 3e-3, 0.1][self.level]
        if self.level == 2 and self.wrong_above and 1 > x.mean() > self.wrong_above:
            error = 0.2
        return x * self.weight * (1 + error)


class Pools(nn.Module):
    """Sums the real positions of each row. Every position takes as long, padded or not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, values, attention_mask):
        spend(1e-4 * values.numel())
        return (self.weight * values * attention_mask).sum(1, keepdim=True)


def requests():
    """Single rows of 100 to 600 positions, and pairs of one such row and one that is four fifths padding."""
    generator = torch.Generator().manual_seed(0)
    for length in range(100, 700, 100):
        for lengths in ([length], [length, length // 5]):
            mask = torch.arange(length) < torch.tensor(lengths)[:, None]
            yield {"values": torch.rand(mask.shape, generator=generator), "attention_mask": mask.long()}


class Rounds(nn.Conv2d):
    """Loses a little in bf16. A call has a fixed cost, which channels-last halves."""

    def __init__(self):
        super().__init__(3, 8, 3)

    def forward(self, x):
        spend(0.01 if self.weight.is_contiguous(memory_format=torch.channels_last) else 0.02)
        return super().forward(x)


class Colours(nn.Module):
    """Calls a picture by its strongest channel. The quick one overlooks a faint third channel."""

    def __init__(self, is_quick=False):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.is_quick = is_quick

    def forward(self, x):
        spend(0.01 if self.is_quick else 0.02)
        return x.mean((2, 3)) * self.weight - self.is_quick * torch.tensor([0, 0, 1.5])


class BlindAtTheEdges(nn.Module):
    """A separator that errs in the first and last 200 samples of a chunk, which an overlap fades out."""

    sources = ("voice", "rest")

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(0.5))

    def forward(self, mix):
        spend(mix.numel() * 1e-6)
        gain = torch.ones(mix.shape[-1])
        gain[:200] = gain[-200:] = 0.5
        return (self.weight * gain * mix)[:, None].expand(-1, 2, -1, -1)


def convolution():
    torch.manual_seed(0)
    return nn.Conv2d(3, 8, 3)


def pictures():
    return torch.utils.data.TensorDataset(torch.randn(80, 3, 8, 8, generator=torch.Generator().manual_seed(0)))
