import torch
from parts import Trainer, labelled, mlp
from torch.utils.data import DataLoader

model = mlp(dropout=0.1)
teacher = mlp(dropout=0.1).eval().requires_grad_(False)
trainer = Trainer(model)
loader = DataLoader(labelled(1000), batch_size=64, shuffle=True)
validation = DataLoader(labelled(500), batch_size=128)
while True:
    model.train()
    for inputs, _ in loader:
        print(trainer.update(model(inputs), teacher(inputs).softmax(1)).item())
    model.eval()
    with torch.no_grad():
        for inputs, labels in validation:
            print((model(inputs).argmax(1) == labels).sum().item())
