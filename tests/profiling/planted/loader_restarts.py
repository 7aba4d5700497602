import time

from parts import Trainer, labelled, mlp
from torch.utils.data import DataLoader


def connect(worker):
    time.sleep(0.15)


model = mlp()
trainer = Trainer(model)
loader = DataLoader(labelled(512), batch_size=64, num_workers=1, worker_init_fn=connect)  # planted
while True:
    for inputs, labels in loader:
        trainer.update(model(inputs), labels)
