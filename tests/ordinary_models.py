"""Small models in the shapes that people really write. Tests name them as `ordinary("Cached")`."""

import os
from collections import namedtuple
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.nn import functional

WIDTH = 16


def is_optimized():
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


class OneLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x)


class Faint(OneLayer):
    def forward(self, x):
        return self.linear(x).float() * 1e-10


def mapped():
    net = nn.Sequential(nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256))
    torch.save(net.state_dict(), file := f"weights-{os.getpid()}.pt")
    net.load_state_dict(torch.load(file, mmap=True), assign=True)
    return net


class Cached(OneLayer):
    """Attends over all that it has seen, or over the last `window` rows of it."""

    def __init__(self, window=None):
        super().__init__()
        self.seen, self.window = None, window

    def forward(self, x):
        new = self.linear(x).detach()
        self.seen = new if self.seen is None else torch.cat([self.seen, new])[-(self.window or 10**9) :]
        return (x @ self.seen.T).softmax(-1) @ self.seen


class Streams(OneLayer):
    """Keeps a running sum in a buffer, in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(WIDTH))

    def forward(self, x):
        self.total.mul_(0.5).add_(x.mean(0))
        return self.linear(x + self.total)


class KeepsHistory(OneLayer):
    def __init__(self, only_a_number=False):
        super().__init__()
        self.history, self.only_a_number = [], only_a_number

    def forward(self, x):
        self.history.append(x.mean() if self.only_a_number else x + 1)
        return self.linear(x)


class Hides(nn.Module):
    """Hides its body behind weights. If it `is_broken`, its optimized path leaves the body out."""

    def __init__(self, by, is_broken=True):
        super().__init__()
        self.by, self.is_broken = by, is_broken
        self.body, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.tensor({"gate": 0.0, "sigmoid": -30.0}.get(by, 1.0)))
        self.scale = nn.Parameter(torch.full((WIDTH, 1), 1e-6))
        self.register_buffer("ramp", torch.zeros(1))
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.zeros_(self.norm.weight)
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        y = x if self.is_broken and is_optimized() else self.body(x)
        ways = {
            "last_layer": lambda: self.out(y),
            "gate": lambda: self.gate.tanh() * y,
            "layer_scale": lambda: self.scale.T * y,
            "buffer": lambda: self.ramp * y,
            "norm": lambda: self.norm(y),
            "sigmoid": lambda: self.gate.sigmoid() * y,
            "constant": lambda: 1e-12 * y,
        }
        return x + ways[self.by]()


def fading(depth=12):
    """With the default initialisation, its first layers hardly show in its output."""
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())), OneLayer())


class ChangesItsInput(OneLayer):
    """Writes down the sum of each input, before it changes it."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        with Path("sums").open("a") as file:
            if not torch.jit.is_tracing():  # A trace would hold for this sum alone.
                print(list(x.shape), float(x.detach().sum()), file=file)
        ways = {
            "scale": lambda: x.mul_(255),
            "data": lambda: x.data.mul_(255),
            "shape": lambda: x.unsqueeze_(0),
            "weight": lambda: x.add_(self.linear.bias),
        }
        return self.linear(ways[self.how]())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 2**16)

    def forward(self, x):
        return {"small": self.small(x), "more": [self.large(x), x.argmax(-1)]}


class MasksWithNumpy(nn.Linear):
    """Augments its input, and is wrong in bf16."""

    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x):
        y = super().forward(x * torch.from_numpy(numpy.random.rand(16) < 0.5))
        return y * (1 if y.dtype == torch.float32 else 1.2)


class Noisy(OneLayer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return functional.dropout(self.norm(self.linear(x)), 0.1) + torch.randn_like(x)


class Unrepeatable(OneLayer):
    def forward(self, x):
        return self.linear(x) + torch.tensor(list(os.urandom(WIDTH)))


class MaskedLogits(OneLayer):
    def __init__(self, mask="-inf", factor=1.0):
        super().__init__()
        self.mask, self.factor = float(mask), factor

    def forward(self, x):
        logits = self.linear(x) * (self.factor if is_optimized() else 1)
        return logits.masked_fill(torch.arange(WIDTH) >= 12, self.mask)


class Overflows(OneLayer):
    def forward(self, x):
        return self.linear(x) * 1e3 * torch.logspace(0, 4, WIDTH).to(x.dtype).clamp(max=1e4)


Detections = namedtuple("Detections", "scores labels keep")


class Detects(OneLayer):
    def __init__(self, wrong=None):
        super().__init__()
        self.wrong = wrong

    def forward(self, x):
        scores, wrong = self.linear(x), self.wrong if is_optimized() else None
        labels = scores.argmin(-1) if wrong == "labels" else scores.argmax(-1)
        return Detections(scores, labels + 10**6, scores < 0 if wrong == "keep" else scores > 0)


class CutsAGradient(nn.Module):
    """The layer that is cut has a thousandth of the whole gradient."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(WIDTH, 4096), nn.Linear(WIDTH, 1)

    def forward(self, x):
        small = self.narrow(x)
        return self.wide(x) + 1e-3 * (small.detach() if is_optimized() else small)


class FreezesItsStatistics(OneLayer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        self.norm.momentum = 0.0 if is_optimized() else 0.1
        return self.norm(self.linear(x))


class StaysInFp32(OneLayer):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            y = functional.linear(x.float(), self.linear.weight.float(), self.linear.bias.float())
        return y.to(x.dtype)


def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)))


def normalised():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))


def pooled_and_normalised():
    return nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.BatchNorm2d(4))


def sparse():
    return nn.Sequential(nn.EmbeddingBag(100, WIDTH, sparse=True), nn.Linear(WIDTH, 1))


class OddTensors(OneLayer):
    def __init__(self):
        super().__init__()
        self.register_buffer("graph", torch.eye(WIDTH).to_sparse())
        self.register_buffer("nothing", torch.empty(0))
        self.register_buffer("repeated", torch.zeros(1).expand(WIDTH))
        self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.order = nn.Parameter(torch.arange(WIDTH).flip(0), requires_grad=False)

    def forward(self, x):
        y = self.linear(x @ self.graph.to_dense() + self.repeated)
        return y[:, self.order].float() * self.turn


class Padded(nn.Module):
    """Takes a mask in which true means padding, and the true lengths."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x, padding, lengths):
        x = self.attention(x, x, x, key_padding_mask=padding)[0]
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1]


def strided():
    return nn.Sequential(nn.Conv1d(2, 4, 4, stride=4), nn.ConvTranspose1d(4, 2, 4, stride=4))


class Complains(OneLayer):
    """Raises that message, from `from_batch` on, or only when it is optimized."""

    def __init__(self, message, from_batch=None):
        super().__init__()
        self.message, self.from_batch = message, from_batch

    def forward(self, x):
        if len(x) >= self.from_batch if self.from_batch else is_optimized():
            raise RuntimeError(self.message)
        return self.linear(x)


class FillsTheDisk(OneLayer):
    def forward(self, x):
        if is_optimized():
            Path("/dev/full").write_text("compiled code")
        return self.linear(x)


class ReusesItsLoss(OneLayer):
    """Returns 1, 2, 3... in the same memory each time, as a replayed CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.memory, self.calls = torch.zeros(()), 0

    def forward(self, x, target):
        self.calls += 1
        loss = self.linear(x).sum() * 0
        loss.data = self.memory.fill_(self.calls)
        return loss


class Crowds(OneLayer):
    """Makes its process's device say that memory is short."""

    def __init__(self):
        super().__init__()
        from bench_runner.devices.device import Device

        Device.is_crowded = lambda self: True
