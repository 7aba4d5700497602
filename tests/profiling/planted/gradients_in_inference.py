import torch
from parts import WIDTH, mlp

model = mlp().eval()
inputs = torch.randn(256, WIDTH)
while True:
    classes = model(inputs).argmax(1)  # planted
