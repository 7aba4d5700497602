"""Stand-ins for the user's samples, which an export must not hold: noise of their shapes, types and ranges."""

from typing import Any

import torch
from torch import Tensor

from bench_runner.portable.outputs import map_tensors
from bench_runner.verify.checks.awkward_inputs import is_mask, unpadded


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
