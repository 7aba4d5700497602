import torch
from parts import WIDTH, mlp

weights = mlp().state_dict()
inputs = torch.randn(128, WIDTH)
with torch.no_grad():
    while True:
        model = mlp().eval()  # planted
        model.load_state_dict(weights)
        model(inputs)
