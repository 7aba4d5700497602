"""Sees every optimizer's updates for a `CurveLog`, and has a baseline skip those that fp16's scaler skipped."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench_runner.portable.optimizers import weights_of
from bench_runner.portable.outputs import is_finite
from bench_runner.verify.curves.curves import Update
from bench_runner.verify.curves.log import CurveLog


class UpdateWatch:
    """A run that skips an update has missed a batch, which no rounding explains. So both sides must miss it."""

    def __init__(self, to_skip: Collection[Update] = ()) -> None:
        self.log: CurveLog | None = None  # Until there is one, updates belong to step 0.
        self.overflowed: list[Update] = []
        self._to_skip = to_skip
        self._optimizers: list[Optimizer] = []
        self._hidden_gradients: dict[Tensor, Tensor | None] = {}  # during an update that is skipped

    @contextmanager
    def watching(self) -> Iterator[None]:
        scaled_step = torch.amp.GradScaler.step

        def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
            if scaler.is_enabled() and not is_finite(gradients):
                self.overflowed.append(self._note(optimizer))
            return scaled_step(scaler, optimizer, *args, **kwargs)

        with (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            patch.object(torch.amp.GradScaler, "step", step),
        ):
            yield

    def _note(self, optimizer: Optimizer) -> Update:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        step = 0
        if self.log:
            self.log.follow(weights_of(optimizer))
            step = self.log.steps + 1
        return step, self._optimizers.index(optimizer)

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        update = self._note(optimizer)
        if update in self._to_skip:
            for weight in weights_of(optimizer):
                self._hidden_gradients[weight] = weight.grad
                weight.grad = None
        elif self.log and update not in self.overflowed:  # A fused optimizer is called after an overflow too.
            self.log.note_gradients(weights_of(optimizer), getattr(optimizer, "grad_scale", None))

    def _after_update(self, *_: object) -> None:
        for weight, gradient in self._hidden_gradients.items():
            weight.grad = gradient
        self._hidden_gradients = {}
