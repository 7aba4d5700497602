"""Models and data for the scripts beside this file. Each of those marks the line to edit with `# planted`."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

WIDTH = 512


def mlp(dropout=0.0):
    return nn.Sequential(
        nn.Linear(WIDTH, 1024), nn.ReLU(), nn.Dropout(dropout), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def labelled(rows):
    return TensorDataset(torch.randn(rows, WIDTH), torch.randint(10, (rows,)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 128)
        self.layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)

    def forward(self, tokens, attention_mask=None):
        is_padding = tokens == 0 if attention_mask is None else attention_mask == 0
        return self.layer(self.embed(tokens), src_key_padding_mask=is_padding)[:, 0]


class Trainer:
    def __init__(self, model):
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def update(self, scores, labels):
        loss = nn.functional.cross_entropy(scores, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss
