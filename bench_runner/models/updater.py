"""The backward pass and the weight update, with what fp16 needs: a loss scale and fp32 master weights."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.benchmarks.spec import FUSABLE, TrainSpec
from bench_runner.config.precision import Precision
from bench_runner.models.missing_packages import naming_missing_packages
from bench_runner.models.state import values_of
from bench_runner.models.user_code import import_target
from bench_runner.portable.outputs import dense, is_finite
from bench_runner.status import Unsupported

_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "radam": torch.optim.RAdam,
}
_COMPARED_UPDATES, _SMALL = 3, 1e-3
_OF_AN_OPTIMIZER = ("optimizer", "lr", "momentum", "weight_decay", "optimizer_kwargs", "fused")


def make_optimizer(weights: list[Tensor], options: TrainSpec, build: Any = None) -> torch.optim.Optimizer:
    """`build` takes the place of the user's own function, which an export holds a copy of."""
    name = options.optimizer
    with naming_missing_packages(may_be_own=True):
        build = build or _OPTIMIZERS.get(name) or import_target(name)
    own = {"lr": options.lr} | ({"momentum": options.momentum} if name in ("sgd", "rmsprop") else {})
    own |= {"weight_decay": options.weight_decay} if options.weight_decay or name in _OPTIMIZERS else {}
    if options.fused and "fused" not in inspect.signature(build).parameters:
        raise Unsupported(f"The optimizer {name} has no fused kernel. {', '.join(FUSABLE)} have one.")
    optimizer = build(weights, **own | ({"fused": True} if options.fused else {}) | (options.optimizer_kwargs or {}))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{name} must return a torch.optim.Optimizer, and returned {type(optimizer).__name__}.")
    if (closure := inspect.signature(optimizer.step).parameters.get("closure")) and closure.default is closure.empty:
        raise Unsupported(f"{name} needs a closure. Step it in a function of your own, as model.step.")
    return optimizer


def compare_updates(
    weights: list[Tensor], gradients: list[Tensor | None], options: TrainSpec, reference: TrainSpec
) -> tuple[float | None, float | None]:
    """The error of a few updates against the reference's optimizer, if that is another. And what bf16 weights add."""
    pairs = [(w.detach(), gradient) for w, gradient in zip(weights, gradients, strict=True) if gradient is not None]
    error = rounding = None
    if any(getattr(options, key) != getattr(reference, key) for key in _OF_AN_OPTIMIZER):
        # Small weights do not round an update away. Real ones show their decay, and then take fp64.
        small = _update_error(
            pairs, (options, torch.float32), (reference, torch.float32), min(options.lr, 1.0) * _SMALL
        )
        error = max(small, _update_error(pairs, (options, torch.float64), (reference, torch.float64)))
    if options.optimizer != "none" and any(weight.dtype == torch.bfloat16 for weight in weights):
        rounding = _update_error(pairs, (options, torch.bfloat16), (options, torch.float32))
    return error, rounding


def _update_error(
    pairs: list[tuple[Tensor, Tensor]],
    ours: tuple[TrainSpec, torch.dtype],
    theirs: tuple[TrainSpec, torch.dtype],
    scale: float = 1.0,
) -> float:
    """On copies of one weight at a time."""

    def move(weight: Tensor, gradient: Tensor, options: TrainSpec, dtype: torch.dtype) -> Tensor:
        start = dense(weight) * scale if weight.is_complex() else (dense(weight).float() * scale).to(dtype)
        copy = start.clone()
        if options.optimizer != "none":
            optimizer = make_optimizer([copy], options)
            for step in range(_COMPARED_UPDATES):
                copy.grad = torch.empty_like(copy).copy_(gradient.roll(step) if gradient.dim() else gradient)
                optimizer.step()
        return copy - start

    errors = energy = 0.0
    for weight, gradient in pairs:
        mine, right = move(weight, gradient, *ours), move(weight, gradient, *theirs)
        errors += float((mine - right).abs().double().square().sum())
        energy += float(right.abs().double().square().sum())
    return math.sqrt(errors / energy) if energy else float(errors > 0)


def _room_above(gradients: list[Tensor | None]) -> float:
    """The power of two that lifts the largest to a sixteenth of fp16's range, up to 2**16."""
    largest = max((float(g.abs().max()) for g in gradients if g is not None and g.numel()), default=0.0)
    return 2.0 ** min(16, 12 - math.frexp(largest)[1])


class Updater:
    """Make it while the weights are fp32, and call `start` once they have their final type and layout."""

    def __init__(self, weights: list[nn.Parameter], options: TrainSpec, precision: Precision, device_type: str) -> None:
        self._weights: list[Tensor] = list(weights)
        self._options = options
        self.optimizer: torch.optim.Optimizer | None = None
        needs_masters = precision.weights == "fp16" and options.optimizer != "none"
        self._masters = [p.detach().to(torch.float32, copy=True) for p in weights] if needs_masters else []
        self._static_scale = None if options.loss_scale == "dynamic" else float(options.loss_scale)
        self._scaler = None
        if "fp16" in (precision.weights, precision.autocast):
            self._scaler = torch.amp.GradScaler(device_type, init_scale=self._static_scale or 2.0**16)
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
        """A fused optimizer is stepped all the same after an overflow, and told of it. Reading that would wait."""
        self._updates = self._updates + 1 - getattr(optimizer, "found_inf", 0)

    def backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise Unsupported("No gradient leads from the loss to a weight, so there is nothing to train.")
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def update(self) -> None:
        if self.had_gradient is None:
            self.had_gradient = [weight.grad is not None for weight in self._weights]
        if self.optimizer and self._scaler:
            self._scaled_update(self.optimizer, self._scaler)
        else:
            self._take_norm(self._weights, self.loss_scale if self._scaler and self.measures_norm else None)
            if self.optimizer:
                self.optimizer.step()
        self.clear_gradients()

    def _take_norm(self, weights: list[Tensor], scale: float | None = None) -> None:
        """It stays on the device, since reading it would wait for the step."""
        if self.measures_norm or self.clip:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            norm = nn.utils.get_total_norm([values_of(g.coalesce()) if g.is_sparse else g for g in gradients])
            if self.clip:
                nn.utils.clip_grads_with_norm_(weights, self.clip, norm)
            self._norm = norm / scale if scale else norm

    @property
    def last_norm(self) -> float | None:
        """Of the last step's gradients, before clipping."""
        return None if self._norm is None else float(self._norm)

    def also_clear(self, parameters: Sequence[Tensor]) -> None:
        self._also_trained += parameters

    def clear_gradients(self) -> None:
        for weight in (*self._weights, *self._masters, *self._also_trained):
            weight.grad = None

    def _scaled_update(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        for weight, master in zip(self._weights, self._masters, strict=False):
            master.grad = None if weight.grad is None else weight.grad.float()
        self._attempts += 1
        if self.measures_norm or self.clip:
            scaler.unscale_(optimizer)
            self._take_norm(self._masters or self._weights)
        scaler.step(optimizer)  # skips the update if a gradient overflowed
        scaler.update(self._static_scale)
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(self._weights, self._masters)

    def gradients_of(
        self, losses: Callable[[], Iterable[Tensor]], undo: Callable[[], None]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """A loss and its unscaled gradients, on the CPU. A dynamic loss scale is taken to where it would settle.

        `losses` gives one for each piece of the batch. `undo` takes back an attempt at another scale.
        """
        scale, may_rise = self._fitting_scale or self.loss_scale or 1.0, self._fitting_scale is None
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
            elif may_rise and (room := _room_above(gradients)) > 1:
                scale *= room
            else:
                break
            may_rise = False
            undo()
        self._fitting_scale = scale
        unscaled = [None if g is None else (g if g.is_complex() else g.float()) / scale for g in gradients]
        return sum(parts[1:], parts[0]), unscaled

    @property
    def skipped_steps(self) -> int | None:
        return self._attempts - int(self._updates) if self._scaler and self.optimizer else None

    @property
    def is_searching_for_scale(self) -> bool:
        """A dynamic scale starts high, and halves with each skipped step until the gradients fit."""
        return bool(self.skipped_steps) and not self._updates and self._static_scale is None

    @property
    def loss_scale(self) -> float | None:
        return self._scaler.get_scale() if self._scaler else None
