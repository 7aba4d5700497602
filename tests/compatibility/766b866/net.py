import torch
from torch import nn


def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def pairs(batch_size):
    return torch.randn(batch_size, 3, 8, 8), torch.randn(batch_size, 3)


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run(batch):
        (model(batch[0]) - batch[1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return run
