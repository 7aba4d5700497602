"""Problems on which two right runs part quickly, or whose loss falls below what bf16 resolves."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn
from torch.nn import functional

from bench_runner.verify.curves.log import CurveLog, jitter_weights
from bench_runner.verify.curves.updates import UpdateWatch
from tests.bench.training import problems
from tests.bench.training.problems import Recipe


@cache
def linear_map():
    x, _ = problems.points()
    return x, x @ torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


@cache
def clusters():
    x, labels = problems.points()
    return x + 4 * functional.one_hot(labels, 16), labels


def linear():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4))


def train_gan(setting, steps, seed, replica=0, jitter=0.0, redraws=False, to_skip=()):
    torch.manual_seed(seed)
    generator = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16))
    critic = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    jitter_weights([*generator.parameters(), *critic.parameters()], jitter, replica)
    options = {"lr": 5e-3, "betas": (0.5, 0.999)}
    if setting.update:
        options[setting.update] = True
    optimizers = {part: torch.optim.Adam(part.parameters(), **options) for part in (critic, generator)}
    scaler = torch.amp.GradScaler("cpu", enabled=setting.autocast == torch.float16)
    watch = UpdateWatch(to_skip)
    watch.log = log = CurveLog()
    real, _ = clusters()
    with watch.watching():
        for _ in range(steps):
            for part, optimizer in optimizers.items():
                with torch.autocast("cpu", setting.autocast, enabled=bool(setting.autocast)):
                    score = critic(generator(torch.randn(32, 4))).float()
                    loss = functional.softplus(-score).mean()
                    if part is critic:
                        real_score = critic(real[torch.randint(len(real), (32,))]).float()
                        loss = functional.softplus(score).mean() + functional.softplus(-real_score).mean()
                optimizer.zero_grad()
                log.note_loss(loss)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
            scaler.update()
            log.end_step()
    return replace(log.run(), overflowed=watch.overflowed)


_PLAIN = {"augments": False, "decays_lr": False, "warmup_steps": 1, "label_smoothing": 0.0}
_RECIPES = {
    "LSTM at a rate of 20": Recipe(problems.lstm, problems.sentences, torch.optim.SGD, 20, momentum=0, clip=0.25),
    "regression to no loss": Recipe(linear, linear_map, torch.optim.SGD, 0.02),
    "separable classes": Recipe(problems.mlp, clusters, torch.optim.Adam, 0.03),
}
TRAINERS = {name: partial(problems.train, replace(recipe, **_PLAIN)) for name, recipe in _RECIPES.items()}
TRAINERS["GAN"] = train_gan
