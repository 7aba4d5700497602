import os

import torch
from parts import Trainer, labelled, mlp

torch.set_num_threads(16 * os.cpu_count())  # planted
model = mlp()
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
while True:
    trainer.update(model(inputs), labels)
