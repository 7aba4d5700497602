import torch
from parts import labelled, mlp
from torch.utils.data import DataLoader

model = mlp().eval()
loader = DataLoader(labelled(1000))  # planted
with torch.no_grad():
    while True:
        hits = sum(int(model(inputs).argmax() == label) for inputs, label in loader)
