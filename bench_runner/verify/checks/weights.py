"""Changes a model's weights for the sake of a check."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from bench_runner.models.state import values_of

_TINY = 0.02  # of the size at which a weight passes its input on


def check_generator(seed: int = 0) -> torch.Generator:
    """Returns a generator whose numbers are unrelated to those that made the weights under a small seed."""
    return torch.Generator().manual_seed(0x5EED_CA5E + seed)


def reveal(module: nn.Module, generator: torch.Generator) -> int:
    """Gives ordinary values to weights behind which a fault could hide, and returns how many tensors that changed.

    Zero or tiny ones hide what they multiply, and a scale of one or a shift of zero hides its own absence.
    """
    statistics = [(name, x) for name, x in module.named_buffers() if name.endswith(("running_mean", "running_var"))]
    gates = [(name, x) for name, x in module.named_buffers() if _has_floats(x) and _is_tiny(values_of(x))]
    changed = 0
    for name, tensor in dict([*module.named_parameters(), *statistics, *gates]).items():
        if not _has_floats(tensor):
            continue
        revealing = _revealing(name, values_of(tensor), generator)
        if revealing is not None:
            values_of(tensor).copy_(revealing)
            changed += 1
    return changed


def amplify(weights: Mapping[str, Tensor]) -> None:
    """Doubles each weight that is no shift."""
    for name, weight in weights.items():
        if _has_floats(weight) and not _is_shift(name):
            values_of(weight).mul_(2)


def jitter(weights: Sequence[Tensor], share: float, generator: torch.Generator) -> None:
    """Moves each weight at random by up to that share of itself, as rounding would."""
    for values in map(values_of, weights):
        if values.is_floating_point() or values.is_complex():
            values.mul_(_uniform(values, 1 - share, 1 + share, generator))


def _revealing(name: str, values: Tensor, generator: torch.Generator) -> Tensor | None:
    """Returns the values to put in their place, or None if they hide nothing."""
    if _is_shift(name):
        if not values.any():
            return _uniform(values, -0.1, 0.1, generator)
    elif _is_tiny(values):
        fan_in = _fan_in(values)
        if fan_in > 1:
            return _uniform(values, -1, 1, generator) * math.sqrt(3 / fan_in)
        return _uniform(values, 0.25, 0.75, generator).copysign(values)  # An epsilon must stay positive.
    if values.numel() > 1 and values.min() == values.max():
        return values * _uniform(values, 0.5, 1.5, generator)
    return None


def _is_shift(name: str) -> bool:
    return "bias" in name.rpartition(".")[2] or name.endswith("running_mean")


def _has_floats(tensor: Tensor) -> bool:
    """Whether it holds floats that can be written one by one, which those of an expanded view cannot."""
    return tensor.is_floating_point() and values_of(tensor).numel() > 0 and 0 not in values_of(tensor).stride()


def _is_tiny(values: Tensor) -> bool:
    return float(values.float().norm()) * math.sqrt(_fan_in(values) / values.numel()) < _TINY


def _fan_in(values: Tensor) -> int:
    """Returns the inputs of each output. That is 1 for a gate or a scale, in whatever shape it is broadcast."""
    if values.squeeze().dim() > 1:
        return values.numel() // len(values)
    return 1


def _uniform(like: Tensor, low: float, high: float, generator: torch.Generator) -> Tensor:
    return torch.empty(like.shape).uniform_(low, high, generator=generator).to(like.device)
