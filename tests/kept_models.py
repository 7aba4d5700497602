"""Models whose input has a meaning, and training steps as people write them."""

import copy
import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


def note(**facts):
    with Path("notes").open("a") as file:
        print(json.dumps(facts), file=file)


def notes():
    return [json.loads(line) for line in Path("notes").read_text().splitlines()]


class Pools(nn.Module):
    """Fails on noise: lengths must be positive and fit, and the ids are few."""

    def __init__(self, width=8, sees=False):
        super().__init__()
        self.table, self.head, self.sees = nn.Embedding(5, width), nn.Linear(width, 3), sees

    def forward(self, ids, extras, scale=1.0, how="sum"):
        if self.sees:
            note(ids=ids.tolist(), lengths=extras["lengths"].tolist(), scale=scale, how=how)
        mask = torch.arange(ids.shape[1]) < extras["lengths"][:, None]
        pooled = (self.table(ids) * mask[..., None]).sum(1) / extras["lengths"][:, None]
        return self.head(pooled + extras["parts"][0]) * scale

    def embed(self, ids):
        return self.table(ids)


def padded(batch_size, chunk_size=6):
    extras = {"lengths": torch.randint(1, chunk_size + 1, (batch_size,)), "parts": [torch.randn(batch_size, 1)]}
    return {"ids": torch.randint(5, (batch_size, chunk_size)), "extras": extras, "scale": 2.0, "how": "mean"}


class BakesInLengths(Pools):
    def forward(self, ids, extras, **plain):
        return super().forward(ids, extras | {"lengths": torch.tensor(extras["lengths"].tolist())})


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def labelled(batch_size):
    return torch.randn(batch_size, 4), torch.randint(3, (batch_size,))


class EndsWithLoss(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x, labels=None):
        return (logits := super().forward(x)), None if labels is None else functional.cross_entropy(logits, labels)


def plain_step(model, batch, optimizer):
    optimizer.zero_grad()
    functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def step_of_parts(model, x, y, optimizer, scaler):
    optimizer.zero_grad()
    scaler.scale(functional.cross_entropy(model(x), y)).backward()
    scaler.step(optimizer)
    scaler.update()


def only_a_loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def diverges(model, batch):
    (model(batch[0]).sum() * torch.inf).backward()


class Gan(nn.Module):
    def __init__(self, flaw=1.0):
        super().__init__()
        self.generator, self.critic, self.flaw = mlp(), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), flaw
        self.average = copy.deepcopy(self.generator).requires_grad_(False)


def pictures(batch_size):
    return torch.randn(batch_size, 3)


def gan_step(gan):
    critics, generators = torch.optim.RMSprop(gan.critic.parameters()), torch.optim.Adam(gan.generator.parameters())

    def step(real):
        fake = gan.generator(torch.randn(len(real), 4))
        critics.zero_grad()
        (functional.softplus(gan.critic(fake.detach())) + functional.softplus(-gan.critic(real))).mean().backward()
        critics.step()
        generators.zero_grad()
        fake.register_hook(lambda gradient: gradient * gan.flaw)
        functional.softplus(-gan.critic(fake)).mean().backward()
        generators.step()
        with torch.no_grad():
            for mean, weight in zip(gan.average.parameters(), gan.generator.parameters(), strict=True):
                mean.lerp_(weight, 0.01)

    return step


class Halves(torch.optim.Optimizer):
    def __init__(self, params, lr, factor=0.5):
        super().__init__(params, {"lr": lr})
        note(lr=lr, factor=factor)

    def step(self, closure=None):
        pass
