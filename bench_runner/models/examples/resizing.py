"""Makes other inputs out of an example's tensors, and leaves their meaning: masks, lengths and indices stay valid."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_CHANGE = 0.2
_FEW_VALUES = 8


def items_of(tensors: Sequence[Tensor]) -> int:
    if not tensors:
        raise ValueError("The example holds no tensor.")
    return next((len(x) for x in tensors if x.dim() and len(x)), 1)


def with_items(tensors: Sequence[Tensor], count: int, first: int = 0) -> list[Tensor]:
    """Each tensor that has the batch in front gets `count` of its items, in turn."""
    own = items_of(tensors)
    chosen = torch.arange(first, first + count) % own
    return [x[chosen] if x.dim() and len(x) == own else x for x in tensors]


def jittered(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each value moves towards zero by a little, unless they are whole numbers or only a few different ones."""
    if not x.is_floating_point() or x.layout != torch.strided or torch.equal(x, x.round()):
        return x
    if len(x.flatten()[: 2**16].unique()) <= min(_FEW_VALUES, x.numel() // 2):
        return x
    return x * (1 - _MOST_CHANGE * torch.rand(x.shape, generator=generator)).to(x.dtype)
