"""Turns a well-behaved input into those that break traces and runtimes: padding, uneven lengths, repeats, extremes.

An integer never leaves the range from zero to its own largest value, since a bad index would poison a CUDA context.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench_runner.verify.checks.difference import MASKED

Inputs = tuple[Tensor, ...]
# The names of the awkward inputs, as messages give them.
ZEROS = "zeros"
REPEATS = "repeated indices"
_LARGE = "large values"
_UNPADDED = "no padding"
_RIGHT = "padding on the right"
_LEFT = "padding on the left"
_GAPS = "gaps"


def awkward_inputs(inputs: Sequence[Tensor], loudness: float | None) -> dict[str, Inputs]:
    """Returns, by name, the awkward forms that differ from `inputs` and from each other.

    `loudness` scales the large values, and None leaves floats alone.
    """
    changes: dict[str, Callable[[Tensor], Tensor]] = {name: partial(_padded, name) for name in (_RIGHT, _LEFT, _GAPS)}
    changes[_UNPADDED] = unpadded
    changes[REPEATS] = _repeated
    if loudness:
        changes[ZEROS] = _silent
        changes[_LARGE] = partial(_loud, factor=loudness)
    forms: dict[str, Inputs] = {}
    for name, change in changes.items():
        changed = tuple(change(x) if x.layout == torch.strided and x.numel() else x for x in inputs)
        if not any(_are_equal(changed, earlier) for earlier in (inputs, *forms.values())):
            forms[name] = changed
    return forms


def is_mask(x: Tensor) -> bool:
    """Whether a tensor looks like a mask: booleans, zeros and ones, or what is added to attention scores."""
    if x.dtype == torch.bool:
        return x.dim() >= 1
    if x.is_complex() or x.dim() < 2:
        return False
    return bool(((x == 0) | (x == 1)).all() and x.any()) or _is_added_mask(x)


def is_signal(x: Tensor) -> bool:
    return x.is_floating_point() and not is_mask(x)


def _is_added_mask(x: Tensor) -> bool:
    return x.is_floating_point() and bool(((x == 0) | (x <= MASKED)).all() and x.any())


def _is_index(x: Tensor) -> bool:
    return x.dtype in (torch.int64, torch.int32) and not is_mask(x)


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(a is b or torch.equal(a, b) for a, b in zip(first, second, strict=True))


def _is_content(padding: str, x: Tensor) -> Tensor:
    """Returns a mask of the places along the last axis that are not padding, with other amounts for each item.

    Each item has some of both, whichever value means padding to the model.
    """
    length = x.shape[-1]
    batch_size = len(x) if x.dim() > 1 else 1
    items = torch.arange(batch_size, device=x.device)
    amounts = (1 + (items + 1) * length // 3 % max(1, length - 1))[:, None]
    places = torch.arange(length, device=x.device)
    if padding == _GAPS:
        is_content = (places + amounts) % 3 != 0
    elif padding == _LEFT:
        is_content = places >= amounts
    else:
        is_content = places < length - amounts
    shape = [1] * x.dim()
    shape[0] = batch_size
    shape[-1] = length
    return is_content.view(shape).expand_as(x)


def _padded(padding: str, x: Tensor) -> Tensor:
    if _is_index(x) and x.dim() < 2:  # Lengths. They fall, as packed sequences need.
        longest = 1.0 if padding == _RIGHT and x.numel() > 1 else 0.7
        shares = torch.linspace(longest, 0.2, x.numel()).to(x.device).view(x.shape)
        return torch.minimum(x, (x * shares).ceil().to(x.dtype))
    if not (is_mask(x) or _is_index(x)) or x.shape[-1] < 2:
        return x
    is_content = _is_content(padding, x)
    if _is_added_mask(x):
        return torch.zeros_like(x).masked_fill(~is_content, x.min())
    if is_mask(x):
        return is_content.to(x.dtype).contiguous()
    return x.masked_fill(~is_content, 0)


def unpadded(x: Tensor) -> Tensor:
    """Returns a mask that hides nothing in place of a mask, and any other tensor as it is."""
    if not is_mask(x) or not x.any():
        return x
    if _is_added_mask(x):
        return torch.zeros_like(x)
    return torch.ones_like(x)


def _repeated(x: Tensor) -> Tensor:
    """Fills indices with their first one, and with their last one in every third place."""
    if not _is_index(x):
        return x
    values = x.flatten()
    is_third = torch.arange(len(values), device=x.device) % 3 == 2
    return torch.where(is_third, values[-1], values[0]).view(x.shape)


def _silent(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if is_signal(x) else x


def _loud(x: Tensor, factor: float) -> Tensor:
    """Scales a signal up, and gives it a bright patch, since noise would average out."""
    if not is_signal(x):
        return x
    loud = x * factor
    if x.dim():
        patch = loud[..., : max(1, x.shape[-1] // 2)]
        patch.abs_()
    return loud
