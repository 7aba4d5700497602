"""Turns a well-behaved input into those that break traces and runtimes: padding, uneven lengths, repeats, extremes.

An integer never leaves the range from zero to its own largest value, since a bad index would poison a CUDA context.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]
ZEROS, REPEATS, LARGE = "zeros", "repeated indices", "large values"
_MASKED = -9e3  # and below, in a mask that is added to scores
_PADDINGS = ("padding on the right", "padding on the left", "gaps")


def awkward_inputs(inputs: Sequence[Tensor], loudness: float | None) -> dict[str, Inputs]:
    """By name, those that differ from `inputs`. `loudness` scales the large values, and None leaves floats alone."""
    changes: dict[str, Callable[[Tensor], Tensor]] = {name: partial(_padded, name) for name in _PADDINGS}
    changes |= {"no padding": unpadded, REPEATS: _repeated}
    if loudness:
        changes[ZEROS] = lambda x: torch.zeros_like(x) if is_signal(x) else x
        changes[LARGE] = lambda x: _loud(x, loudness) if is_signal(x) else x
    found: dict[str, Inputs] = {}
    for name, change in changes.items():
        changed = tuple(change(x) if x.layout == torch.strided and x.numel() else x for x in inputs)
        if not any(all(map(_are_equal, changed, earlier)) for earlier in (inputs, *found.values())):
            found[name] = changed
    return found


def is_mask(x: Tensor) -> bool:
    if x.is_complex() or x.dim() < (1 if x.dtype == torch.bool else 2):
        return False
    return x.dtype == torch.bool or bool(((x == 0) | (x == 1)).all() and x.any()) or _is_added_mask(x)


def is_signal(x: Tensor) -> bool:
    return x.is_floating_point() and not is_mask(x)


def _is_added_mask(x: Tensor) -> bool:
    return x.is_floating_point() and bool(((x == 0) | (x <= _MASKED)).all() and x.any())


def _is_index(x: Tensor) -> bool:
    return x.dtype in (torch.int64, torch.int32) and not is_mask(x)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.equal(a, b)


def _kept(padding: str, x: Tensor) -> Tensor:
    """Along the last axis, with other amounts for each item. Each has some of both, whichever value means padding."""
    length, items = x.shape[-1], len(x) if x.dim() > 1 else 1
    places = torch.arange(length, device=x.device)
    padded = (1 + (torch.arange(items, device=x.device) + 1) * length // 3 % max(1, length - 1))[:, None]
    if padding == "gaps":
        kept = (places + padded) % 3 != 0
    else:
        kept = places >= padded if padding.endswith("left") else places < length - padded
    return kept.view(*x.shape[:1] * (x.dim() > 1), *[1] * (x.dim() - 2), length).expand_as(x)


def _padded(padding: str, x: Tensor) -> Tensor:
    if _is_index(x) and x.dim() < 2:  # Lengths. They fall, as packed sequences need.
        shares = torch.linspace(1.0 if padding.endswith("right") and x.numel() > 1 else 0.7, 0.2, x.numel())
        return torch.minimum(x, (x * shares.to(x.device).view(x.shape)).ceil().to(x.dtype))
    if not (is_mask(x) or _is_index(x)) or x.shape[-1] < 2:
        return x
    if _is_added_mask(x):
        return torch.zeros_like(x).masked_fill(~_kept(padding, x), x.min())
    return _kept(padding, x).to(x.dtype).contiguous() if is_mask(x) else x.masked_fill(~_kept(padding, x), 0)


def unpadded(x: Tensor) -> Tensor:
    if not is_mask(x) or not x.any():
        return x
    return torch.zeros_like(x) if _is_added_mask(x) else torch.ones_like(x)


def _repeated(x: Tensor) -> Tensor:
    if not _is_index(x):
        return x
    values = x.flatten()
    return values[torch.arange(len(values), device=x.device) % 3 // 2 * (len(values) - 1)].view(x.shape)


def _loud(x: Tensor, factor: float) -> Tensor:
    """With a bright patch, where noise would average out."""
    loud = x * factor
    if x.dim():
        patch = loud[..., : max(1, x.shape[-1] // 2)]
        patch.abs_()
    return loud
