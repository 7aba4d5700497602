import itertools

import torch
from parts import WIDTH, mlp
from torch import nn


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, inputs, name):
        return self.body(inputs) / len(name)  # planted


model = torch.compile(Tempered().eval(), backend="eager")
inputs = torch.randn(256, WIDTH)
with torch.no_grad():
    for step in itertools.count():
        model(inputs, f"step {step // 5}")
