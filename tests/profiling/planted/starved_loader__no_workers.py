import time

import torch
from parts import WIDTH, Trainer, mlp
from torch.utils.data import DataLoader, Dataset


class Files(Dataset):
    def __len__(self):
        return 6400

    def __getitem__(self, index):
        time.sleep(0.0005)
        return torch.randn(WIDTH), index % 10


model = mlp()
trainer = Trainer(model)
loader = DataLoader(Files(), batch_size=64)  # planted
while True:
    for inputs, labels in loader:
        trainer.update(model(inputs), labels)
