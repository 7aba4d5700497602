import torch
from parts import WIDTH, mlp

model = mlp().eval()
inputs = torch.randn(256, WIDTH)
with torch.no_grad():
    while True:
        total = 0.0
        scores = model(inputs)
        for row in range(256):
            for column in range(10):
                total += scores[row, column].item()  # planted
