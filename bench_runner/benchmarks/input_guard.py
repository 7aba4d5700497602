"""Gives each step the same input, even if the model changes its input in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench_runner.models.state import uncounted_copy


class InputGuard:
    """Keeps copies through the first step, and after that only those of the inputs that it changed."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._kept = [(x, uncounted_copy(x), x.stride(), x._version) for x in inputs]
        self._has_looked = False

    @property
    def is_needed(self) -> bool:
        """Whether a step changes its input. That is known once `restore` has followed a step."""
        return bool(self._kept)

    def restore(self) -> None:
        """Puts back the inputs that the last step changed."""
        if not self._has_looked:
            # By value too, since writing through `.data`, numpy or an AOT program leaves the version as it was.
            self._kept = [
                (x, copy, strides, version)
                for x, copy, strides, version in self._kept
                if x._version != version or not torch.equal(x.cpu(), copy)
            ]
            self._has_looked = True
        for x, copy, strides, _ in self._kept:
            if x.requires_grad:  # `x += weight` has tied it to the last step's graph.
                x.detach_().requires_grad_(False)
            x.as_strided_(copy.shape, strides).copy_(copy)
