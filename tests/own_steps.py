"""A training job as people write it: a step that clips, schedules and averages, and batches with more than tensors."""

import copy
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), Block(), Block(), nn.Linear(8, 3))

    def forward(self, x):
        return self.layers(x)

    def loss(self, scores, labels, names):
        weights = torch.tensor([float(len(name)) for name in names])
        return (functional.cross_entropy(scores, labels, reduction="none") * weights).mean()


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        x = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return {"features": {"x": x}, "label": index % 3, "name": "n" * (1 + index % 5)}


class Pairs(Records):
    def __getitem__(self, index):
        record = super().__getitem__(index)
        return record["features"]["x"], record["label"]


def records(batch_size):
    names = ["n" * (1 + index % 5) for index in range(batch_size)]
    return {"features": {"x": torch.randn(batch_size, 4)}, "label": torch.randint(3, (batch_size,)), "name": names}


def whole_step(model):
    temperature = torch.ones((), requires_grad=True)  # which the model does not hold
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.5, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    average = copy.deepcopy(model.layers[0].weight.detach())

    def step(batch):
        optimizer.zero_grad()
        loss = model.loss(model(batch["features"]["x"]) * temperature, batch["label"], batch["name"])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        average.lerp_(model.layers[0].weight.detach().to(average), 0.1)
        if "RANK" in os.environ:
            with Path(f"weights-{os.environ['WORLD_SIZE']}-{os.environ['RANK']}").open("a") as file:
                print(float(temperature.detach()), float(average.sum()), file=file)
        return loss

    return step


def steps_by_hand(model, batch):
    """Calls no backward(), so nothing exchanges its gradients."""
    loss = model.loss(model(batch["features"]["x"]), batch["label"], batch["name"])
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight -= 0.1 * gradient
    return loss
