import torch
from parts import WIDTH, mlp

model = mlp(dropout=0.1)
inputs = torch.randn(256, WIDTH)
with torch.no_grad():
    while True:
        model(inputs)  # planted
