"""How far an optimizer's updates lie from the reference's, on the same gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.models.training.updater import make_optimizer
from bench_runner.portable.outputs import dense

_COMPARED_UPDATES = 3
_SMALL = 1e-3  # the size of a small weight, as a share of the learning rate
_OPTIMIZER_KEYS = ("optimizer", "lr", "momentum", "weight_decay", "optimizer_kwargs", "fused")


@dataclass(frozen=True)
class _Rule:
    """An optimizer, and the type of the weights that it updates."""

    options: TrainSpec
    dtype: torch.dtype

    def movement(self, weight: Tensor, gradient: Tensor, scale: float) -> Tensor:
        """Returns how a few updates move a copy of the weight, which starts at `scale` times its values."""
        values = dense(weight)
        start = values * scale if weight.is_complex() else (values.float() * scale).to(self.dtype)
        copy = start.clone()
        if self.options.optimizer != "none":
            optimizer = make_optimizer([copy], self.options)
            for step in range(_COMPARED_UPDATES):
                copy.grad = torch.empty_like(copy).copy_(gradient.roll(step) if gradient.dim() else gradient)
                optimizer.step()
        return copy - start


def compare_updates(
    weights: list[Tensor], gradients: list[Tensor | None], options: TrainSpec, reference: TrainSpec
) -> tuple[float | None, float | None]:
    """Returns the error against the reference's optimizer, if that is another, and the error that bf16 weights add."""
    pairs = [(w.detach(), gradient) for w, gradient in zip(weights, gradients, strict=True) if gradient is not None]
    error = None
    if any(getattr(options, key) != getattr(reference, key) for key in _OPTIMIZER_KEYS):
        # Small weights do not round an update away. Real ones show their decay, and then take fp64.
        scale = min(options.lr, 1.0) * _SMALL
        on_small = _relative_error(pairs, _Rule(options, torch.float32), _Rule(reference, torch.float32), scale)
        on_real = _relative_error(pairs, _Rule(options, torch.float64), _Rule(reference, torch.float64))
        error = max(on_small, on_real)
    rounding = None
    if options.optimizer != "none" and any(weight.dtype == torch.bfloat16 for weight in weights):
        rounding = _relative_error(pairs, _Rule(options, torch.bfloat16), _Rule(options, torch.float32))
    return error, rounding


def _relative_error(pairs: list[tuple[Tensor, Tensor]], rule: _Rule, reference: _Rule, scale: float = 1.0) -> float:
    """Returns the relative error of the movements over all weights. It copies one weight at a time."""
    squared_error = 0.0
    energy = 0.0
    for weight, gradient in pairs:
        moved = rule.movement(weight, gradient, scale)
        expected = reference.movement(weight, gradient, scale)
        squared_error += float((moved - expected).abs().double().square().sum())
        energy += float(expected.abs().double().square().sum())
    if not energy:
        return float(squared_error > 0)
    return math.sqrt(squared_error / energy)
