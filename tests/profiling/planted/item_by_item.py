import torch
from parts import WIDTH, mlp

model = mlp().eval()
rows = torch.randn(1000, WIDTH)
with torch.no_grad():
    while True:
        classes = []
        for row in rows:
            classes.append(model(row.unsqueeze(0)).argmax().item())  # planted
