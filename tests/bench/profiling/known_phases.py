"""A script whose phases take known times. Arguments: `sleep` or `spin`, and `loader` or `generator`."""

import sys
import time

import torch
from torch import nn

PHASES_MS = {"loader": 8, "transfer": 3, "forward": 12, "backward": 18, "optimizer": 4, "other": 5}


def take(phase):
    end_s = time.perf_counter() + PHASES_MS[phase] / 1000
    if sys.argv[1] == "sleep":
        time.sleep(PHASES_MS[phase] / 1000)
    while time.perf_counter() < end_s:
        pass


class Batch:
    def to(self, device):
        take("transfer")
        return torch.ones(1, 4, device=device)


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            take("loader")
            yield Batch()


class Net(nn.Linear):
    def forward(self, x):
        take("forward")
        y = super().forward(x)
        y.register_hook(lambda _: take("backward"))
        return y


class Optimizer(torch.optim.SGD):
    def step(self):
        take("optimizer")
        super().step()


def main():
    net = Net(4, 4)
    optimizer = Optimizer(net.parameters())
    batches = Batches()
    if sys.argv[2] == "loader":
        batches = torch.utils.data.DataLoader(batches, batch_size=None)
    for batch in batches:
        optimizer.zero_grad()
        net(batch.to("cpu")).sum().backward()
        optimizer.step()
        take("other")


if __name__ == "__main__":
    main()
