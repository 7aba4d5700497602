"""A small model that learns, with steps and data sets that go wrong on request."""

import numpy
import torch
from torch import nn
from torch.nn import functional


class Learner(nn.Module):
    """`fault` starts after the steps that the check of single steps takes."""

    def __init__(self, fault=None, gain=1.0):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.1)) for _ in range(2)]
        self.layers = nn.Sequential(*blocks, nn.Linear(8, 2))
        self.fault = fault
        self.gain = gain
        self.steps = 0

    def forward(self, x):
        return self.gain * self.layers(x)


def step(model, batch, optimizer, scaler):
    x, y = batch
    model.steps += 1
    if model.steps == 20 and model.fault != "no scheduler":
        optimizer.param_groups[0]["lr"] /= 10
    scaler.scale(functional.mse_loss(model(x), y)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def example(batch_size):
    x = torch.randn(batch_size, 8)
    return x, x[:, :2] + 1


class Points(torch.utils.data.Dataset):
    def __init__(self, is_seeded=True):
        self.is_seeded = is_seeded

    def __len__(self):
        return 64

    def __getitem__(self, index):
        x = torch.randn(8, generator=torch.Generator().manual_seed(index)) + 0.1 * torch.randn(8)
        if not self.is_seeded:
            x += 0.1 * numpy.random.default_rng().random()
        return x, x[:2] + 1
