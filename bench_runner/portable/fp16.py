"""A training step in fp16, which needs a loss scale, and with fp16 weights also fp32 master weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
MOST_SKIPPED_STEPS = 40  # enough to halve a loss scale from there to below fp16's range


def make_scaler(device_type: str, fixed_scale: float | None, enabled: bool = True) -> torch.amp.GradScaler:
    """Returns the loss scaler. With no fixed scale it starts high, and halves until the gradients fit."""
    return torch.amp.GradScaler(device_type, init_scale=fixed_scale or _FIRST_SCALE, enabled=enabled)


def master_of(weight: Tensor) -> Tensor:
    """Returns an fp32 copy of a weight, in which updates add up that fp16 would round away."""
    return weight.detach().to(torch.float32, copy=True)


def scaled_update(
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    fixed_scale: float | None,
    weights: Sequence[Tensor] = (),
    masters: Sequence[Tensor] = (),
    frees_gradients: bool = False,
    on_unscaled: Callable[[], None] | None = None,
) -> None:
    """Updates the weights from the gradients of a scaled loss. It skips the update if a gradient overflowed.

    If there are `masters`, the optimizer holds those, and they are then copied to `weights`. With `frees_gradients`,
    each fp16 gradient is freed as soon as its master has it. `on_unscaled` may read or clip the true gradients.
    """
    for weight, master in zip(weights, masters, strict=False):
        master.grad = None if weight.grad is None else weight.grad.float()
        if frees_gradients:
            weight.grad = None
    if on_unscaled:
        scaler.unscale_(optimizer)
        on_unscaled()
    scaler.step(optimizer)
    scaler.update(fixed_scale)
    if masters:
        with torch.no_grad():
            torch._foreach_copy_(list(weights), list(masters))
