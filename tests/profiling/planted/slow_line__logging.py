import time

from parts import Trainer, labelled, mlp


def log(loss):
    time.sleep(0.01)  # planted


model = mlp()
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
while True:
    log(trainer.update(model(inputs), labels).item())
