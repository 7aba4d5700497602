import time

import torch
from parts import WIDTH, Trainer, labelled
from torch import nn

torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, 10))
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
while True:
    trainer.update(model(inputs), labels)
    if torch.distributed.get_rank() == 1:
        time.sleep(0.03)  # planted
