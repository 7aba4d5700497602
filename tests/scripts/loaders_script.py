"""Trains a module on each of many kinds of loader. Each call takes 10 ms on the clock that the recorder reads."""

import itertools
import sys
import threading
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info

SHIFT = float(sys.argv[1])
now_s = 0.0
time.perf_counter = lambda: now_s


def spend():
    global now_s
    now_s += 0.01


class Net(nn.Linear):
    def forward(self, x):
        getattr(sys, "spend", int)()
        return super().forward(x)


class Rows(Dataset):
    """Item i is full of i."""

    shift = 0.0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"weight": torch.ones(3), "x": torch.full((2, 2), index + self.shift), "y": index}


class Mapped(Rows):
    def __init__(self):
        self.values = numpy.load("values.npy", mmap_mode="r")[1:]

    def __getitem__(self, index):
        return {"x": torch.tensor(self.values[index])}


class Locked(Rows):
    def __init__(self):
        self.lock = threading.Lock()


class Downloaded(Rows):
    def __getitem__(self, index):
        return super().__getitem__(int(Path("downloaded.txt").read_text()))


class Caching(Rows):
    def __getitem__(self, index):
        Path("cache.txt").write_text("")
        return super().__getitem__(index)


class Counting(IterableDataset):
    start = 0

    def __iter__(self):
        return iter(range(self.start, self.start + 8))


def start_at_100(worker):
    get_worker_info().dataset.start = 100


def collate(numbers):
    return {"x": torch.tensor(numbers)[:, None].repeat(1, 4)}


def train(name, batches, prepare=lambda x: x.flatten(1).float()):
    net = type(name, (Net,), {})(4, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-4, momentum=0.5)
    for batch in itertools.islice(batches, 2):
        net(prepare(batch["x"])).sum().backward()
        optimizer.step()


sys.spend = spend
torch.manual_seed(0)
Path("downloaded.txt").write_text("1")
rows = Rows()
rows.shift = SHIFT
train("Loaderless", [{"x": torch.randn(4, 4)}] * 2)
train("Plain", DataLoader(rows, batch_size=4, shuffle=True, num_workers=1, prefetch_factor=3, drop_last=True))
train("Streamed", DataLoader(Counting(), batch_size=4, collate_fn=collate, num_workers=1, worker_init_fn=start_at_100))
train("Mapped", DataLoader(Mapped(), batch_size=4))
train("Scaled", DataLoader(Rows(), batch_size=6), lambda x: x.flatten(1).div_(255))
train("Weighted", DataLoader(Rows(), batch_size=4, sampler=WeightedRandomSampler(range(12), 12)))
for kind in (Locked, Downloaded, Caching):
    train(kind.__name__, DataLoader(kind(), batch_size=4))
