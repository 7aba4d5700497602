import torch
from parts import WIDTH, mlp
from torch import nn


class Clipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, inputs):
        scores = self.body(inputs)
        if scores.max() > 100:  # planted
            scores = scores / 100
        return scores.softmax(1)


model = torch.compile(Clipped().eval(), backend="eager")
inputs = torch.randn(256, WIDTH)
with torch.no_grad():
    while True:
        model(inputs)
