from parts import Trainer, labelled, mlp
from torch.utils.data import DataLoader

model = mlp()
trainer = Trainer(model)
loader = DataLoader(labelled(6400), batch_size=128, num_workers=2, persistent_workers=True)
while True:
    for inputs, labels in loader:
        trainer.update(model(inputs), labels)
