"""Models for the exporter, int8 and variants, each with one thing that those could get wrong."""

import argparse
import collections
import dataclasses
import os
import time

import numpy
import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)


class Spectral(Layer):
    """Two real-valued parts, with complex values between them."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(16, 16)

    def forward(self, x):
        spectrum = torch.fft.rfft(self.layer(x))  # SPECTRAL
        return self.last(torch.fft.irfft(spectrum * spectrum.conj()))


class Special(Layer):
    def forward(self, x):
        return torch.special.bessel_j0(self.layer(x))  # SPECIAL


class Complex(Layer):
    def forward(self, x):
        return torch.fft.fft(x) @ self.layer.weight.cfloat()  # COMPLEX


class ThroughNumpy(Layer):
    def forward(self, x):
        return torch.from_numpy(numpy.tanh(self.layer(x).numpy()))  # NUMPY


class Branches(Layer):
    def forward(self, x):
        if x[0, 0] > 0:  # BRANCH
            return self.layer(x)
        return -self.layer(x)


class Asserts(Layer):
    def forward(self, x):
        assert not (x > 100).any()
        return self.layer(x)[:, : int(torch.tensor(4) + (x.abs() >= 0).all())]


class Remembers(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(16))

    def forward(self, x):
        y = self.layer(x) + self.last
        self.last.copy_(y.mean(0))
        x.mul_(2)
        return y


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    kept: dict
    name: str


class Nested(Layer):
    def forward(self, x):
        y = self.layer(x)
        return Result(y, {"large": y[y > 0].sum(), "best": y.argmax(1), "none": None, "again": y}, "result")


class Draws(Layer):
    def forward(self, x):
        y = self.layer(x)
        return y + torch.randn_like(y)


class Wide(nn.Module):
    """32 MiB of weights, and for a batch of 256 an activation of 64 MiB."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 2**16, bias=False), nn.Linear(2**16, 64, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu_())


class Ranks(nn.Module):
    """Linear layers on inputs of 2, 3 and 4 dimensions, and one that gets two of these."""

    def __init__(self):
        super().__init__()
        self.flat, self.tokens, self.grid, self.shared = (nn.Linear(size, size) for size in (64, 32, 16, 32))

    def forward(self, x):
        x = self.grid(self.tokens(self.flat(x).view(-1, 2, 32)).view(-1, 2, 2, 16)).view(-1, 2, 32)
        return self.shared(self.shared(x).mean(1))


class Outlier(nn.Module):
    """One feature of the input of `layers.2` is so large that int8 rounds all the others to nothing."""

    def __init__(self, size=1e4):
        super().__init__()
        torch.manual_seed(0)  # so that they count as trained
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.register_buffer("spike", torch.zeros(64).index_fill(0, torch.tensor([0, 32]), size))
        with torch.no_grad():
            self.layers[2].weight[:, [0, 32]] = 0
            for layer in self.layers:
                layer.weight.mul_(2.5)
                layer.bias.mul_(0.1)

    def forward(self, x):
        for place, layer in enumerate(self.layers):
            x = layer(x.maximum(self.spike) if place == 2 else x.relu() if place else x)
        return x


def vectors(count=64):
    return torch.utils.data.TensorDataset(torch.randn(count, 64, generator=torch.Generator().manual_seed(1)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.layer(self.norm(x)).relu()


def blocks():
    return nn.Sequential(*(Block(16) for _ in range(3)), nn.Linear(16, 24), Block(24), Block(24), nn.Linear(24, 4))


class Attention(nn.Module):
    def __init__(self, kind="math", wait_s=0.0):
        super().__init__()
        self.kind, self.wait_s = kind, wait_s
        names = ["query", "key", "value"]
        for name in names if kind == "math" else reversed(names):  # so that one seed gives other weights
            setattr(self, name, nn.Linear(8, 8))
        self.register_buffer("scale", torch.tensor(1.0 if kind == "unscaled" else 8**-0.5))

    def forward(self, x):
        query, key, value = self.query(x), self.key(x), self.value(x)
        if self.kind == "fused":
            return functional.scaled_dot_product_attention(query, key, value)
        time.sleep(self.wait_s)
        return (query @ key.mT * self.scale).softmax(-1) @ value


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        return torch.cat([self.first(x), self.second(x)], 1)


class Joined(nn.Module):
    """The same as `Apart`, in one layer of another name."""

    def __init__(self):
        super().__init__()
        apart, self.both = Apart(), nn.Linear(16, 16)
        self.both.load_state_dict(
            {name: torch.cat([getattr(one, name) for one in apart.children()]) for name in ("weight", "bias")}
        )

    def forward(self, x):
        return self.both(x)


class Smooths(nn.Module):
    """A separator that is wrong near a chunk's ends, so that overlap matters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # so that they count as trained
        self.filters = nn.Conv1d(2, 8, 33, padding=16)

    def forward(self, x):
        return self.filters(x).unflatten(1, (4, 2))


def reports_switches():
    names = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
    assert all(os.environ.get(name) == "1" for name in names)
    return nn.Linear(16, 16)


class Gated(nn.Module):
    """A convolution and a GLU. Only over the channels of an ungrouped one do the halves of its weights give theirs."""

    def __init__(self, axis=1, groups=1, bias=True, is_reused=False):
        super().__init__()
        self.layer = nn.Conv1d(4, 8, 3, stride=2, padding=2, dilation=2, groups=groups, bias=bias)
        self.axis, self.is_reused = axis, is_reused

    def forward(self, x):
        y = self.layer(x)
        return functional.glu(y, self.axis) + (y.mean() if self.is_reused else 0)


class LongSums(nn.Module):
    """Each output adds up millions of values."""

    def __init__(self):
        super().__init__()
        self.group, self.instance = nn.GroupNorm(1, 4), nn.InstanceNorm1d(4, affine=True)
        self.layer = nn.LayerNorm([4, 1_500_000])
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        x = x + 0.5
        sums = x.std((1, 2), keepdim=True), x.var(correction=0), x.var(-1, False), x.square().mean(), x.sum((0, 2))
        return self.group(x), self.instance(x), self.layer(x), *sums


Pair = collections.namedtuple("Pair", ["scores", "best"])


class Scorer(nn.Module):
    """Has what `apply` must keep or notice: settings, a cache, tied and normalised weights, and classes of its own."""

    def __init__(self, limit=100.0, activation=nn.ReLU):
        super().__init__()
        torch.manual_seed(0)  # so that they count as trained
        self.config = argparse.Namespace(limit=limit, note="never read")
        self.body = nn.Sequential(nn.Linear(16, 16), activation(), nn.Dropout(0.5), nn.Linear(16, 16))
        self.head = nn.Linear(16, 16)
        self.head.weight = self.body[0].weight
        self.register_buffer("offset", torch.ones(16), persistent=False)
        self.last_width = None

    def forward(self, x, scale=1.0):
        self.last_width = x.shape[-1]
        y = self.embed(x).clamp(max=self.config.limit) * scale
        return Result(y, {"pairs": [Pair(row, row.argmax()) for row in y]}, "result")

    def embed(self, x):
        return self.head(self.body(x)) + self.offset


class Doubles(Layer):
    """Writes to its input, before a guard can trip."""

    def forward(self, x):
        y = self.layer(x.mul_(2))
        return y if x.abs().max() < 100 else -y


class TracksItsInput(Layer):
    """Each call writes to buffers that its result does not depend on."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)

    def forward(self, x):
        return self.layer(functional.batch_norm(x, self.norm.running_mean, self.norm.running_var, training=True))
