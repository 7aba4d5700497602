import torch
from parts import Encoder, Trainer
from torch import nn

model = Encoder()
trainer = Trainer(model)
while True:
    rows = [torch.randint(1, 1000, (length,)) for length in [100, *torch.randint(5, 20, (7,)).tolist()]]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)  # planted
    trainer.update(model(tokens), torch.zeros(8, dtype=torch.long))
