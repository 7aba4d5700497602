import torch
from parts import Trainer, labelled, mlp
from torch import nn

torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(mlp())
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
while True:
    trainer.update(model(inputs), labels).item()
