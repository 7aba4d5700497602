from torch import nn


class Convolutions(nn.Module):
    """A hundred passes through ten equal residual convolutions, so that each `extra` pass is 1% more work."""

    def __init__(self, extra):
        super().__init__()
        self.passes = 100 + extra
        self.layers = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(10))

    def forward(self, x):
        y = x
        for index in range(self.passes):
            y = self.layers[index % 10](y).relu_().add_(x)
        return y
