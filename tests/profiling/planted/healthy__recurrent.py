import torch
from parts import WIDTH
from torch import nn

cell = nn.GRUCell(WIDTH, WIDTH).eval()
with torch.no_grad():
    while True:
        state = torch.zeros(1, WIDTH)
        for frame in torch.randn(200, 1, WIDTH):
            state = cell(frame, state)
