"""The backward pass and the weight update, with what fp16 needs: a loss scale and fp32 master weights."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.benchmarks.spec import FUSABLE, TrainSpec
from bench_runner.config.precision import Precision
from bench_runner.models.imports.missing_packages import naming_missing_packages
from bench_runner.models.imports.user_code import import_target
from bench_runner.models.state import values_of
from bench_runner.portable.fp16 import make_scaler, master_of, scaled_update
from bench_runner.portable.outputs import dense, is_finite
from bench_runner.status import Unsupported

_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "radam": torch.optim.RAdam,
}


def make_optimizer(weights: list[Tensor], options: TrainSpec, build: Any = None) -> torch.optim.Optimizer:
    """Returns the benchmark's optimizer for these weights.

    `build` takes the place of the user's own function, which an export holds a copy of.
    """
    name = options.optimizer
    with naming_missing_packages(may_be_user_code=True):
        build = build or _OPTIMIZERS.get(name) or import_target(name)
    keywords: dict[str, Any] = {"lr": options.lr}
    if name in ("sgd", "rmsprop"):
        keywords["momentum"] = options.momentum
    if options.weight_decay or name in _OPTIMIZERS:
        keywords["weight_decay"] = options.weight_decay
    if options.fused:
        if "fused" not in inspect.signature(build).parameters:
            raise Unsupported(f"The optimizer {name} has no fused kernel. {', '.join(FUSABLE)} have one.")
        keywords["fused"] = True
    keywords |= options.optimizer_kwargs or {}
    optimizer = build(weights, **keywords)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{name} must return a torch.optim.Optimizer, and returned {type(optimizer).__name__}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise Unsupported(f"{name} needs a closure. Step it in a function of your own, as model.step.")
    return optimizer


def widened(gradient: Tensor) -> Tensor:
    """Returns a real gradient in fp32, and a complex one as it is."""
    if gradient.is_complex():
        return gradient
    return gradient.float()


def _room_above(gradients: list[Tensor | None]) -> float:
    """Returns the power of two that lifts the largest to a sixteenth of fp16's range, up to 2**16."""
    largest = max((float(g.abs().max()) for g in gradients if g is not None and g.numel()), default=0.0)
    return 2.0 ** min(16, 12 - math.frexp(largest)[1])


class Updater:
    """The backward pass and the update of a timed step.

    Make it while the weights are fp32, and call `start` once they have their final type and layout.
    """

    def __init__(self, weights: list[nn.Parameter], options: TrainSpec, precision: Precision, device_type: str) -> None:
        self._weights: list[Tensor] = list(weights)
        self._options = options
        self.optimizer: torch.optim.Optimizer | None = None
        needs_masters = precision.weights == "fp16" and options.optimizer != "none"
        self._masters = [master_of(weight) for weight in weights] if needs_masters else []
        self._static_scale = options.fixed_loss_scale
        self._scaler = None
        if "fp16" in (precision.weights, precision.autocast):
            self._scaler = make_scaler(device_type, self._static_scale)
        self._attempts = 0
        self._updates: Tensor | int = 0
        self._also_trained: list[Tensor] = []
        self.measures_norm = False
        self.clip: float | None = None
        self._norm: Tensor | None = None
        self._fitting_scale: float | None = None
        self.had_gradient: list[bool] | None = None  # for each weight, in the first step

    def start(self) -> None:
        # A master in another layout than its gradient would keep the optimizer off its fast path.
        self._masters = [
            torch.empty_like(weight, dtype=torch.float32).copy_(master)
            for weight, master in zip(self._weights, self._masters, strict=False)
        ]
        if self._options.optimizer != "none":
            self.optimizer = make_optimizer(self._masters or self._weights, self._options)
            if self._scaler:
                self.optimizer.register_step_post_hook(self._count_update)

    def _count_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # A fused optimizer is stepped all the same after an overflow, and told of it. Reading that would wait.
        self._updates = self._updates + 1 - getattr(optimizer, "found_inf", 0)

    def backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise Unsupported("No gradient leads from the loss to a weight, so there is nothing to train.")
        if self._scaler:
            loss = self._scaler.scale(loss)
        loss.backward()

    def update(self) -> None:
        if self.had_gradient is None:
            self.had_gradient = [weight.grad is not None for weight in self._weights]
        if self.optimizer and self._scaler:
            self._scaled_update(self.optimizer, self._scaler)
        else:
            scale = self.loss_scale if self.measures_norm else None  # Reading it waits for the device.
            self._take_norm(self._weights, scale)
            if self.optimizer:
                self.optimizer.step()
        self.clear_gradients()

    def _take_norm(self, weights: list[Tensor], scale: float | None = None) -> None:
        """Measures and clips the gradients' norm. It stays on the device, since reading it would wait for the step."""
        if self.measures_norm or self.clip:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            norm = nn.utils.get_total_norm([values_of(g.coalesce()) if g.is_sparse else g for g in gradients])
            if self.clip:
                nn.utils.clip_grads_with_norm_(weights, self.clip, norm)
            self._norm = norm / scale if scale else norm

    @property
    def last_norm(self) -> float | None:
        """The norm of the last step's gradients, before clipping."""
        if self._norm is None:
            return None
        return float(self._norm)

    def also_clear(self, parameters: Sequence[Tensor]) -> None:
        self._also_trained += parameters

    def clear_gradients(self) -> None:
        for weight in (*self._weights, *self._masters, *self._also_trained):
            weight.grad = None

    def _scaled_update(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        self._attempts += 1
        needs_norm = self.measures_norm or self.clip
        scaled_update(
            optimizer,
            scaler,
            self._static_scale,
            weights=self._weights,
            masters=self._masters,
            on_unscaled=self._take_unscaled_norm if needs_norm else None,
        )

    def _take_unscaled_norm(self) -> None:
        self._take_norm(self._masters or self._weights)

    def gradients_of(
        self, losses: Callable[[], Iterable[Tensor]], undo: Callable[[], None]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns a loss and its unscaled gradients, on the CPU. A dynamic scale is taken to where it would settle.

        `losses` gives one for each micro-batch. `undo` takes back an attempt at another scale.
        """
        scale = self._fitting_scale or self.loss_scale or 1.0
        may_rise = self._fitting_scale is None
        while True:
            self.clear_gradients()
            parts = []
            for loss in losses():
                (loss * scale).backward()
                parts.append(loss.detach().to("cpu", copy=True))
            gradients = [None if p.grad is None else dense(p.grad).cpu() for p in self._weights]
            if not self._scaler or self._static_scale or scale < 2**-8:
                break
            if not is_finite(gradients):
                scale /= 2
            elif may_rise and _room_above(gradients) > 1:
                scale *= _room_above(gradients)
            else:
                break
            may_rise = False
            undo()
        self._fitting_scale = scale
        unscaled = [None if gradient is None else widened(gradient) / scale for gradient in gradients]
        return sum(parts[1:], parts[0]), unscaled

    @property
    def skipped_steps(self) -> int | None:
        """The steps whose gradients overflowed, or None if there is no loss scale."""
        if self._scaler and self.optimizer:
            return self._attempts - int(self._updates)
        return None

    @property
    def is_searching_for_scale(self) -> bool:
        """Whether every step so far was skipped. A dynamic scale starts high, and halves until the gradients fit."""
        return bool(self.skipped_steps) and not self._updates and self._static_scale is None

    @property
    def loss_scale(self) -> float | None:
        if self._scaler:
            return self._scaler.get_scale()
        return None
