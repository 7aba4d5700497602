"""Stand-ins for the user's samples, which an export must not hold: noise of their shapes, types and ranges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable.outputs import map_tensors
from bench_runner.verify.checks.awkward_inputs import is_mask, unpadded

Outline = dict[str, Any]  # a tensor's shape and type, and a few numbers on its values


def synthetic_like(samples: Any, seed: int = 0) -> Any:
    """Returns the samples with noise in place of each tensor."""
    generator = torch.Generator().manual_seed(seed)

    def like(x: Tensor) -> Tensor:
        if not x.numel() or x.layout != torch.strided:
            return torch.zeros_like(x)
        if is_mask(x):
            return unpadded(x)
        if x.is_complex():
            return torch.complex(like(x.real), like(x.imag))
        if x.is_floating_point():
            numbers = x.float().nan_to_num(0, 0, 0)
            noise = torch.randn(x.shape, generator=generator).to(x.device) * numbers.std(correction=0) + numbers.mean()
            return noise.clamp(numbers.min(), numbers.max()).to(x.dtype)
        if x.dim() < 2:  # Lengths, or labels.
            return torch.full_like(x, x.max().item())
        return torch.randint(int(x.min()), int(x.max()) + 1, x.shape, generator=generator).to(x)

    return map_tensors(like, samples)


def outlined(call: Sequence[Tensor]) -> list[Outline]:
    """Returns what `drawn` makes a call of the same sizes from. It keeps each item's length, and none of its values."""
    sizes = {size for x in call for size in x.shape[1:]}
    return [{"shape": list(x.shape), "dtype": x.dtype, **_values_of(x, sizes)} for x in call]


def _values_of(x: Tensor, sizes: set[int]) -> Outline:
    if not x.numel() or x.layout != torch.strided:
        return {}
    if is_mask(x) and x.dim() > 1:
        content = unpadded(x).flatten()[0] if x.any() else True
        others = x[x != content]
        padding = others.min().item() if others.numel() else 0
        return {
            "content": type(padding)(content),
            "padding": padding,
            "boxes": [_box_of(item == content) for item in x],
        }
    if x.is_floating_point() or x.is_complex():
        numbers = x.real.float().nan_to_num(0, 0, 0)
        spread = {"mean": float(numbers.mean()), "std": float(numbers.std(correction=0))}
        return spread | {"least": float(numbers.min()), "most": float(numbers.max())}
    if x.dim() > 1:
        return {"least": int(x.min()), "most": int(x.max())}
    if int(x.max()) in sizes:  # The lengths of a padded batch.
        return {"lengths": x.tolist()}
    return {"least": int(x.max()), "most": int(x.max())}


def _box_of(is_content: Tensor) -> list[tuple[int, int]]:
    """Returns where an item's content starts and ends on each axis."""
    if not is_content.any():
        return [(0, 0)]
    box = []
    for axis, size in enumerate(is_content.shape):
        places = is_content.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
        box.append((int(places[0]), int(places[-1]) + 1))
    return box


def drawn(call: Sequence[Outline | Tensor]) -> tuple[Tensor, ...]:
    """Returns the call with noise for each outline, the same each time. A tensor stays as it is."""
    seed = sum(sum(x["shape"]) for x in call if not isinstance(x, Tensor))
    generator = torch.Generator().manual_seed(seed)
    return tuple(x if isinstance(x, Tensor) else _drawn(x, generator) for x in call)


def _drawn(outline: Outline, generator: torch.Generator) -> Tensor:
    shape = outline["shape"]
    dtype = outline["dtype"]
    if "boxes" in outline:
        mask = torch.full(shape, outline["padding"], dtype=dtype)
        for item, box in zip(mask, outline["boxes"], strict=True):
            item[tuple(slice(*ends) for ends in box)] = outline["content"]
        return mask
    if "lengths" in outline:
        return torch.tensor(outline["lengths"], dtype=dtype)
    if "std" in outline:
        noise = torch.randn(shape, generator=generator) * outline["std"] + outline["mean"]
        return noise.clamp(outline["least"], outline["most"]).to(dtype)
    if "most" in outline:
        return torch.randint(outline["least"], outline["most"] + 1, shape, generator=generator).to(dtype)
    return torch.zeros(shape, dtype=dtype)
