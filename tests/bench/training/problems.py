"""Small learning problems, and a training loop in which any part of the recipe or the setting can be changed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from bench_runner.verify.curves.log import CurveLog, digest_of, jitter_weights
from bench_runner.verify.curves.updates import UpdateWatch

ITEMS = 1024
WORDS = 24


@dataclass(frozen=True)
class Recipe:
    """What decides the model that is trained."""

    model: Callable[[], nn.Sequential]
    data: Callable[[], tuple[Tensor, Tensor]]
    optimizer: type[torch.optim.Optimizer]
    lr: float
    batch_size: int = 16
    momentum: float = 0.9
    weight_decay: float = 0.0
    clip: float | None = None
    augments: bool = True
    decays_lr: bool = True
    warmup_steps: int = 10
    label_smoothing: float = 0.1
    clears_gradients: bool = True
    repeats_data: bool = False  # Each epoch has the first one's order.
    freezes_first_layer: bool = False


@dataclass(frozen=True)
class Setting:
    """What should decide only the speed."""

    autocast: torch.dtype | None = None
    channels_last: bool = False
    update: str | None = None  # `fused` or `foreach`
    threads: int = 1
    checkpointing: bool = False
    accumulate: int = 1
    compiles: bool = False
    other_kernels: bool = False  # PyTorch's own in place of oneDNN's, and attention by its formula

    @property
    def rounding(self):
        return {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.autocast]

    @property
    def may_redraw(self):
        return self.channels_last or self.compiles or self.accumulate > 1


class Embedded(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.places = nn.Parameter(0.1 * torch.randn(12, width))

    def forward(self, x):
        return self.words(x) + self.places


class Causal(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


class Recurrent(nn.LSTM):
    def forward(self, x):
        is_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        with torch.autocast("cpu", enabled=is_bf16):
            return super().forward(x)[0]  # oneDNN trains no LSTM in fp16.


def mlp():
    return nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4))


def cnn():
    first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1))
    second = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(first, second, nn.Flatten(), nn.Linear(32, 4))


def transformer():
    block = Causal(32, 2, 64, dropout=0.0, batch_first=True, norm_first=True)
    return nn.Sequential(Embedded(32), block, nn.Linear(32, WORDS))


def lstm():
    return nn.Sequential(Embedded(24), Recurrent(24, 24, batch_first=True), nn.Dropout(0.1), nn.Linear(24, WORDS))


@cache
def points():
    """The labels are a random network's."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ITEMS, 16, generator=generator)
    hidden = (x @ torch.randn(16, 8, generator=generator) / 4).tanh()
    return x, (hidden @ torch.randn(8, 4, generator=generator)).argmax(1)


@cache
def pictures():
    """Each is its class's pattern under noise."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (ITEMS,), generator=generator)
    patterns = torch.randn(4, 3, 8, 8, generator=generator)
    return 0.4 * patterns[labels] + torch.randn(ITEMS, 3, 8, 8, generator=generator), labels


@cache
def sentences():
    """Each word is drawn by the two before it."""
    generator = torch.Generator().manual_seed(0)
    after_last, after_previous = 2 * torch.randn(2, WORDS, WORDS, generator=generator)
    words = list(torch.randint(WORDS, (2, ITEMS), generator=generator))
    while len(words) < 13:
        chances = (after_last[words[-1]] + after_previous[words[-2]]).softmax(1)
        words.append(torch.multinomial(chances, 1, generator=generator)[:, 0])
    text = torch.stack(words, 1)
    return text[:, :-1], text[:, 1:]


RECIPES = {
    "MLP": Recipe(mlp, points, torch.optim.SGD, lr=0.05, weight_decay=5e-4, clip=1.0),
    "CNN": Recipe(cnn, pictures, torch.optim.SGD, lr=0.05, weight_decay=5e-3, clip=1.0),
    "transformer": Recipe(transformer, sentences, torch.optim.AdamW, lr=3e-3, weight_decay=0.1, clip=0.5),
    "LSTM": Recipe(lstm, sentences, torch.optim.Adam, lr=1e-2, weight_decay=1e-4, clip=0.15),
}


def train(recipe, setting, steps, seed, replica=0, jitter=0.0, redraws=False, to_skip=()):
    """Returns the run's curves."""
    torch.manual_seed(seed)
    model = recipe.model()
    jitter_weights(model.parameters(), jitter, replica)
    if redraws:
        torch.manual_seed(seed + 1000 * replica)
    if setting.channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = _optimizer(model, recipe, setting)
    model[0].requires_grad_(not recipe.freezes_first_layer)
    scaler = torch.amp.GradScaler("cpu", enabled=setting.autocast == torch.float16)
    forward = _forward(model, setting)
    watch = UpdateWatch(to_skip)
    watch.log = log = CurveLog()
    backends = [SDPBackend.MATH] if setting.other_kernels else [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    torch.set_num_threads(setting.threads)
    with (
        watch.watching(),
        sdpa_kernel(backends),
        torch.backends.mkldnn.flags(not setting.other_kernels, allow_tf32=None),
    ):
        for step, (x, y) in zip(range(steps), _batches(recipe, seed), strict=False):
            log.note_data("its batches", digest_of([x, y]))
            optimizer.param_groups[0]["lr"] = _learning_rate(recipe, step, steps)
            for inputs, labels in zip(x.chunk(setting.accumulate), y.chunk(setting.accumulate), strict=True):
                with torch.autocast("cpu", setting.autocast, enabled=bool(setting.autocast)):
                    loss = _loss(forward(inputs), labels, recipe) / setting.accumulate
                log.note_loss(loss)
                scaler.scale(loss).backward()
            if recipe.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            scaler.step(optimizer)
            scaler.update()
            if recipe.clears_gradients:
                optimizer.zero_grad()
            log.end_step()
    torch.set_num_threads(1)
    return replace(log.run(), overflowed=watch.overflowed)


def _loss(output, target, recipe):
    if target.is_floating_point():
        return functional.mse_loss(output, target)
    return functional.cross_entropy(output.flatten(0, -2), target.flatten(), label_smoothing=recipe.label_smoothing)


def _optimizer(model, recipe, setting):
    options = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer is torch.optim.SGD:
        options["momentum"] = recipe.momentum
    else:
        options["betas"] = (recipe.momentum, 0.999)
    if setting.update:
        options[setting.update] = True
    return recipe.optimizer(model.parameters(), **options)


def _forward(model, setting):
    if setting.compiles:
        return torch.compile(model)
    if setting.checkpointing:
        return lambda x: model[2:](checkpoint(model[1], model[0](x), use_reentrant=False))
    return model


def _learning_rate(recipe, step, steps):
    lr = recipe.lr * min(1, (step + 1) / recipe.warmup_steps)
    if recipe.decays_lr:
        lr *= (1 + math.cos(math.pi * step / steps)) / 2
    return lr


def _batches(recipe, seed):
    inputs, targets = recipe.data()
    order = torch.Generator().manual_seed(seed)
    noise = torch.Generator().manual_seed(seed)
    while True:
        if recipe.repeats_data:
            order.manual_seed(seed)
        for items in torch.randperm(ITEMS, generator=order).split(recipe.batch_size):
            x = inputs[items]
            if recipe.augments and x.is_floating_point():
                x = x + 0.3 * torch.randn(x.shape, generator=noise)
            elif recipe.augments:
                x = x.masked_fill(torch.rand(x.shape, generator=noise) < 0.1, 0)
            yield x, targets[items]
