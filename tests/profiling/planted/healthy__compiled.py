import torch
from parts import Trainer, labelled, mlp
from torch.utils.data import DataLoader

model = torch.compile(mlp(), backend="eager")
trainer = Trainer(model)
loader = DataLoader(labelled(1000), batch_size=128)
while True:
    for inputs, labels in loader:
        trainer.update(model(inputs), labels)
