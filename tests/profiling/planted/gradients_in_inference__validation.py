from parts import Trainer, labelled, mlp

model = mlp()
trainer = Trainer(model)
inputs, labels = labelled(128).tensors
while True:
    model.train()
    for _ in range(10):
        trainer.update(model(inputs), labels)
    model.eval()
    for _ in range(10):
        hits = (model(inputs).argmax(1) == labels).sum().item()  # planted
