"""Data sets and training steps whose right answer is known. They sleep, so that two cores are enough for them."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


class Delayed(torch.utils.data.Dataset):
    def __init__(self, read_s=0.0, transform_s=0.0, count=64, width=4):
        self.read_s = read_s
        self.count = count
        self.width = width
        self.transform = lambda x: time.sleep(transform_s) or x

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return self.transform(torch.full((self.width,), float(index)))


class Dies(Delayed):
    def __getitem__(self, index):
        if index == 7:
            os.kill(os.getpid(), signal.SIGBUS)
        return super().__getitem__(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return (torch.ones(4) for _ in (range(worker.id, 10, worker.num_workers) if worker else range(10)))


def batches(batch_size):
    """A generator, whose batches are as DALI's."""
    for _ in range(3):
        yield [{"data": torch.ones(batch_size, 4)}]


def slow_collate(items):
    time.sleep(0.02)
    return torch.stack(items)


class Steps(nn.Module):
    """Takes that long forward and backward. With `log`, it writes down the items that it sees."""

    def __init__(self, forward_s=0.0, backward_s=0.0, log=None):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.forward_s = forward_s
        self.backward_s = backward_s
        self.log = log

    def forward(self, x):
        time.sleep(self.forward_s)
        if self.log:
            with Path(f"{self.log}-{os.environ.get('RANK', 0)}-{os.getpid()}").open("a") as file:
                print(*x[:, 0].int().tolist(), f"{float(self.weight.detach()):.9f}", file=file)
        y = x * self.weight
        if y.requires_grad:
            y.register_hook(lambda _: time.sleep(self.backward_s))
        return y


class OnOneRank(Steps):
    def __init__(self, how, forward_s=0.0):
        super().__init__(forward_s)
        self.how = how
        self.calls = 0
        Path(f"pid-{os.environ.get('RANK', 0)}").write_text(str(os.getpid()))

    def forward(self, x):
        self.calls += 1
        if os.environ.get("RANK") == "1":
            if self.how == "slow":
                time.sleep(0.05)
            elif self.how == "large":
                torch.empty(2**24, dtype=torch.uint8)
            elif self.calls == 2 and self.how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            elif self.calls == 2:
                raise ValueError("x" * 2**20)
        return super().forward(x)


class SharesOut(nn.Module):
    """Gives each source that share of the mix."""

    def __init__(self, share=0.25, sources=("drums", "bass", "other", "vocals")):
        super().__init__()
        self.share = nn.Parameter(torch.tensor(share))
        self.sources = list(sources)

    def forward(self, mix):
        return (self.share * mix)[:, None].expand(-1, len(self.sources), -1, -1)


class NamesColours(nn.Module):
    """Calls an image, or each pixel, 0, 1 or 2 by its strongest channel."""

    def __init__(self, each_pixel=False):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(1.0))
        self.each_pixel = each_pixel

    def forward(self, x):
        return self.weight * (x if self.each_pixel else x.mean((2, 3)))
