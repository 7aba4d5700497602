"""Calls many kinds of module. Each call takes 10 ms on the clock that the recorder reads, and Costly's takes 20."""

import logging
import sqlite3
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from parts.packaged import Packaged
from torch import nn

WEIGHT, INPUT = map(float, sys.argv[1:])
now_s = 0.0
time.perf_counter = lambda: now_s


def spend(seconds):
    global now_s
    now_s += seconds


class Timed(nn.Module):
    seconds = 0.01

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers) if len(layers) > 1 else layers[0]

    def forward(self, *args):
        self.wait()
        return self.layers(*args)

    def wait(self):
        with suppress(AttributeError):  # outside this script
            sys.spend(self.seconds)


def named(name, *layers, **members):
    return type(name, (Timed,), members)(*layers).eval()


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(4, 4))

    def forward(self, x):
        return x @ self.weight


class Cluttered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.weight_norm(nn.Linear(4, 4))
        self.tied = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.tied.bias = self.layer.bias
        self.lazy = nn.LazyLinear(2)
        self.activation = lambda x: x.relu() + 1
        self.lock = threading.Lock()
        self.log = Path("log.txt").open("w")  # noqa: SIM115
        self.logger = logging.getLogger("cluttered")
        self.database = sqlite3.connect(":memory:")

    def forward(self, x):
        with self.lock:
            print(x.shape, file=self.log)
            return self.lazy(self.activation(self.tied(self.layer(x))))


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.made_at = time.time()
        self.folder = Path.cwd()

    def forward(self, x):
        return self.layer(x).cumsum(0).cumsum(1)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = named("InFeatures", nn.Linear(4, 4))

    def forward(self, features, cache):
        cache.append(self.inner(features["x"]))
        features["y"] = cache[-1]
        return features


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = named("InWriter", nn.Linear(4, 4))

    def forward(self, x):
        torch.save(x, "inputs.pt")
        return self.inner(x)


sys.spend = spend
unseeded = named("Unseeded", Drawn())
loaded = named("Loaded", nn.Linear(4, 4))
with torch.inference_mode():
    loaded(torch.ones(3, 4))
loaded.layers.load_state_dict({"weight": torch.arange(16.0).sin().view(4, 4), "bias": torch.full((4,), WEIGHT)})
torch.manual_seed(0)
costly = nn.DataParallel(named("Costly", nn.ReLU(inplace=True), nn.Linear(4, 4), seconds=0.02))
cluttered = named("Cluttered", Cluttered())
packaged = named("Packaged", Packaged())
recurrent = named("Recurrent", nn.GRU(4, 6))
mixing = named("Mixing", Mixing())
hooked = named("Hooked", nn.Linear(4, 4))
hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
convolution = named("Convolution", nn.Conv2d(3, 4, 3)).to(memory_format=torch.channels_last)
harmless = named("Harmless", nn.Linear(4, 4)).train()
dropping = named("Dropping", nn.Linear(4, 4), nn.Dropout()).train()
patched = named("Patched", nn.Linear(4, 4), nn.Softsign())
nn.Softsign.forward = lambda module, x: x
trained = named("Trained", nn.Linear(4, 4), nn.Dropout()).train()
optimizer = torch.optim.SGD(trained.parameters(), 0.1, momentum=0.5)
features = Features().eval()
writer = Writer().eval()
negligible = nn.Linear(4, 4).eval()
huge = named("Huge", nn.Identity())

torch.set_num_threads(1)
cache = []
features({"x": torch.ones(3, 4)}, cache)
assert len(cache) == 1
huge(torch.zeros(1).expand(2**27))
for turn in range(2):
    x = torch.arange(12.0).view(3, 4) - 5 + turn
    harmless(x)
    with torch.inference_mode():
        costly(x.clone())
        for module in (unseeded, loaded, cluttered, packaged, mixing, dropping, patched, writer, negligible):
            module(x)
        hooked(x + INPUT)
        recurrent(torch.randn(5 + turn, 3, 4), torch.randn(1, 3, 6))
        with torch.autocast("cpu"):
            convolution(torch.randn(2, 3, 8, 8))
    nn.MSELoss()(trained(x), x).backward()
    optimizer.step()
