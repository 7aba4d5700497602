"""Makes other inputs out of an example's tensors, and leaves their meaning: masks, lengths and indices stay valid."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_CHANGE = 0.2
_FEW_VALUES = 8


def batch_size_of(tensors: Sequence[Tensor]) -> int:
    """An example's batch size: the length of its first tensor that has any."""
    if not tensors:
        raise ValueError("The example holds no tensor.")
    return next((len(x) for x in tensors if x.dim() and len(x)), 1)


def with_batch_size(tensors: Sequence[Tensor], count: int, first: int = 0) -> list[Tensor]:
    """The tensors with a batch size of `count`. Their items are repeated in a cycle, from the item `first` on."""
    batch_size = batch_size_of(tensors)
    indices = torch.arange(first, first + count) % batch_size
    return [x[indices] if x.dim() and len(x) == batch_size else x for x in tensors]


def jittered(x: Tensor, generator: torch.Generator) -> Tensor:
    """`x` with each value moved a little towards zero, unless they are whole numbers or only a few different ones."""
    if not x.is_floating_point() or x.layout != torch.strided or torch.equal(x, x.round()):
        return x
    if len(x.flatten()[: 2**16].unique()) <= min(_FEW_VALUES, x.numel() // 2):
        return x
    return x * (1 - _MOST_CHANGE * torch.rand(x.shape, generator=generator)).to(x.dtype)
