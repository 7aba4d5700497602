"""Training steps with the same gradients. Only the right ones make the first one's updates."""

import torch
from torch.optim import SGD, AdamW

RIGHT = ("plain", "fused", "keeps_its_zeros", "in_two_groups")
WRONG = (
    "diverges",
    "half_the_rate",
    "climbs",
    "never_clears",
    "steps_twice",
    "leaves_a_layer_out",
    "no_momentum",
    "sgd",
)
RATE = 1e-4


def _step(model, optimizer, clear=lambda optimizer: optimizer.zero_grad(), updates=1):
    def step(batch):
        output = model(batch[0] if isinstance(batch, tuple) else batch).float()
        (output - torch.linspace(-1, 1, output.shape[-1])).square().mean().backward()
        for _ in range(updates):
            optimizer.step()
        clear(optimizer)

    return step


def plain(model):
    return _step(model, AdamW(model.parameters(), RATE))


def fused(model):
    return _step(model, AdamW([x for x in model.parameters() if x.requires_grad], RATE, fused=True))


def keeps_its_zeros(model):
    return _step(model, AdamW(model.parameters(), RATE), lambda optimizer: optimizer.zero_grad(set_to_none=False))


def in_two_groups(model):
    weights = list(model.parameters())
    return _step(model, AdamW([{"params": weights[1::2]}, {"params": weights[::2]}], RATE, foreach=True))


def diverges(model):
    return _step(model, AdamW(model.parameters(), 100 * RATE))


def half_the_rate(model):
    return _step(model, AdamW(model.parameters(), RATE / 2))


def climbs(model):
    return _step(model, AdamW(model.parameters(), RATE, maximize=True))


def never_clears(model):
    return _step(model, AdamW(model.parameters(), RATE), lambda optimizer: None)


def steps_twice(model):
    return _step(model, AdamW(model.parameters(), RATE), updates=2)


def leaves_a_layer_out(model):
    weights = list(model.parameters())
    left_out = [x for x in weights if x.dim() > 1][1]
    return _step(model, AdamW([x for x in weights if x is not left_out], RATE), lambda _: model.zero_grad())


def no_momentum(model):
    return _step(model, AdamW(model.parameters(), RATE, betas=(0.0, 0.999)))


def sgd(model):
    return _step(model, SGD(model.parameters(), RATE))
