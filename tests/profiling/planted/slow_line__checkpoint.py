import tempfile

import torch
from parts import Trainer, labelled, mlp

model = mlp()
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
with tempfile.TemporaryDirectory() as folder:
    while True:
        trainer.update(model(inputs), labels)
        torch.save(model.state_dict(), f"{folder}/last.pt")  # planted
