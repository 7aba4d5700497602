import torch
from parts import Trainer, labelled, mlp

torch.autograd.set_detect_anomaly(True)  # planted
model = mlp()
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
while True:
    trainer.update(model(inputs), labels)
