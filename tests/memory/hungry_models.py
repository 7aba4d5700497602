"""Models whose use of memory is known. Tests name them as `hungry("Deep")`."""

import json
from pathlib import Path

import numpy
import torch
from torch import nn

MIB = 2**20


def two_layers():
    return nn.Sequential(nn.Linear(256, 1024, bias=False), nn.Tanh(), nn.Linear(1024, 256, bias=False))


class Residual(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.norm = nn.BatchNorm1d(width) if norm else nn.GroupNorm(1, width)
        self.up = nn.Conv1d(width, 4 * width, 1)
        self.down = nn.Conv1d(4 * width, width, 1)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Deep(nn.Module):
    """For [batch, 8, chunk]. Nearly all of its memory is activations."""

    def __init__(self, depth=6, norm=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Residual(8, norm) for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x).mean(-1)


class Attends(nn.Module):
    """For [batch, chunk, 64]. With few tokens its peak lies in `wide`, and with many in the attention."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(64, 512)
        self.narrow = nn.Linear(512, 64)

    def forward(self, x):
        x = self.narrow(self.wide(x))
        return (x @ x.transpose(1, 2)).softmax(-1) @ x


class Recurs(nn.Module):
    """For [batch, chunk, 64], with a turn of a Python loop for each token."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        state = x[:, 0]
        states = []
        for token in x.unbind(1):
            state = torch.tanh(self.layer(state) + token)
            states.append(state)
        return torch.stack(states, 1)


class Patches(nn.Module):
    """Steps of 16 pixels give it one patch more each, for a while, and steps of 14 always do."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 16, 14, stride=14)

    def forward(self, x):
        tokens = self.embed(x).flatten(2)
        return (tokens.transpose(1, 2) @ tokens).softmax(-1)


class OneLength(Attends):
    def forward(self, x):
        assert x.shape[1] == 256
        return super().forward(x)


class Hoards(nn.Module):
    """Takes `mib` MiB for each item, a piece at a time, or with no `mib` never stops."""

    def __init__(self, mib=None, library="torch", in_constructor=False):
        super().__init__()
        self.mib = mib
        self.library = library
        self.inner = nn.Linear(256, 1)
        if in_constructor:
            self.hoard(1)

    def hoard(self, items):
        kept = []
        ones = {"torch": torch.ones, "numpy": lambda size: numpy.ones(size, "float32")}[self.library]
        while self.mib is None or 8 * len(kept) < self.mib * items:
            kept.append(ones(2 * MIB))

    def forward(self, x):
        self.hoard(len(x))
        return self.inner(x)


class Contrasts(Deep):
    """Each item's output depends on the others."""

    def forward(self, x):
        return super().forward(x - x.mean(0))


class HalfFused(torch.optim.SGD):
    """Its fused form is wrong."""

    def __init__(self, weights, lr, fused=False):
        super().__init__(weights, lr / (1 + fused))


class Shifts(nn.Module):
    """A separator whose stems depend on where a sample lies in its chunk."""

    def __init__(self, channels=2):
        super().__init__()
        self.layer = nn.Conv1d(channels, 3 * channels, 9, padding=4)

    def forward(self, x):
        stems = self.layer(x) * torch.linspace(1, 2, x.shape[-1])
        return stems.unflatten(1, (3, -1))


class Triplets(nn.Module):
    """For [batch, 32]. Its memory grows with the cube of the batch."""

    def __init__(self, how="all"):
        super().__init__()
        self.linear = nn.Linear(32, 16)
        self.how = how

    def forward(self, x):
        embedded = self.linear(x)
        near = embedded @ embedded.T
        if self.how == "numpy":
            scores = near.numpy()
            return near * float((scores[:, :, None] - scores[:, None, :]).clip(0).mean())
        others = near[:, 1:] if self.how == "others" else near
        return (near[:, :, None] - others[:, None, :] + 0.2).relu().mean()


class KeepsOutputs(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.seen = []

    def forward(self, x):
        self.seen.append(super().forward(x))
        return self.seen[-1]


class DropsAttention(nn.Linear):
    """For [batch, chunk, 16]. With dropout, a CPU holds the scores and a GPU does not."""

    def __init__(self):
        super().__init__(16, 48)

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*super().forward(x)[:, None].chunk(3, -1), dropout_p=0.1)


def from_file(path):
    return nn.Linear(32, json.loads(Path(path).read_text())["width"])
