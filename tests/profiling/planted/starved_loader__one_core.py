import os

import torch
from parts import Trainer, labelled, mlp
from torch.utils.data import DataLoader, default_collate


def collate(rows):
    sum(number * number for number in range(600_000))  # planted
    return default_collate(rows)


os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(1)
model = mlp()
trainer = Trainer(model)
loader = DataLoader(labelled(6400), batch_size=64, num_workers=1, collate_fn=collate)
while True:
    for inputs, labels in loader:
        trainer.update(model(inputs), labels)
