import torch
from torch import nn


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(8))

    def forward(self, signal):
        state = torch.zeros(4, 8)
        for frame in signal:
            state = torch.tanh(state * self.decay + frame)  # planted
        return state


model = Filter().eval()
signal = torch.randn(1000, 4, 8)
with torch.no_grad():
    while True:
        model(signal)
