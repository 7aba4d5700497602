"""Data sets that give the same samples by another way, or have one planted fault."""

import itertools
import time

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


def signal(index, width=4):
    return torch.randn(width, generator=torch.Generator().manual_seed(index))


class Signals(Dataset):
    def __init__(self, how="plain", count=22, width=4, read_s=0.0):
        self.how = how
        self.count = count - (how == "short")
        self.width = width
        self.read_s = read_s
        self.cache = {}
        self.generator = numpy.random.default_rng(None if how == "unseeded" else 0)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.cache:
            return self.cache[index]
        time.sleep(self.read_s)
        if self.how == "swapped":
            index = {5: 6, 6: 5}.get(index, index)
        x = signal(index, self.width)
        label = index % 3
        if self.how in ("augmented", "augmented_cache"):
            x += torch.randn(self.width)
        elif self.how in ("unseeded", "own_generator"):
            x += self.generator.random()
        elif self.how == "last_wrong" and index == self.count - 1:
            x[0] += 1
        elif self.how == "label" and index == 13:
            label += 1
        elif self.how == "hole" and index == 13:
            x[1] = torch.nan
        elif self.how == "dict":
            return {"label": label, "image": x}
        if self.how in ("cache", "augmented_cache"):
            self.cache[index] = (x, label)
        elif self.how in ("float16", "bfloat16"):
            self.cache[index] = (x.to(getattr(torch, self.how)).float(), label)
        return x, label


class Stream(IterableDataset):
    def __init__(self, how="plain"):
        self.how = how

    def __iter__(self):
        indices = itertools.count() if self.how == "endless" else range(16)
        worker = get_worker_info()
        if worker and self.how == "sharded":
            indices = indices[worker.id :: worker.num_workers]
        for index in indices:
            yield signal(index) + (self.how == "augmented") * torch.randn(4)


def own_loader(size=4, how="plain"):
    """Its batches are lists of dicts, with a text."""
    items = [{"x": signal(index), "name": f"item {index}"} for index in range(12)]
    if how == "renamed":
        items[6]["name"] = "another"
    return DataLoader(items, batch_size=size, collate_fn=lambda batch: (torch.stack([x["x"] for x in batch]), batch))
