"""A module's first call as the script made it, by which its recording is proven."""

import random
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from bench_runner.portable.outputs import dense, named_values

_MOST_VALUES = 2**18  # that are kept of each output


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: Tensor
    cuda: Tensor | None

    @classmethod
    def read(cls, device: str) -> "RandomState":
        cuda = torch.cuda.get_rng_state(device) if device.startswith("cuda") else None
        return cls(random.getstate(), numpy.random.get_state(), torch.get_rng_state(), cuda)

    def has_advanced(self) -> bool:
        """Returns whether torch has drawn any number since this state was restored."""
        if self.cuda is not None and not torch.equal(self.cuda, torch.cuda.get_rng_state()):
            return True
        return not torch.equal(self.cpu, torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)


class FirstCall(NamedTuple):
    tensors: list[Tensor]
    random_state: RandomState  # before it
    output: list[Tensor]  # as `excerpt_of` gives it


def host_copy(x: Tensor) -> Tensor:
    """Returns a contiguous copy on the CPU, which is no inference tensor."""
    with torch.inference_mode(False):
        return x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def excerpt_of(output: Any) -> list[Tensor]:
    """Returns evenly spaced values of each part of an output."""
    excerpt = []
    for _, tensor in named_values(output):
        values = dense(tensor.detach()).reshape(-1)
        step = (len(values) // _MOST_VALUES) | 1  # An odd step meets each column of a matrix of even width.
        excerpt.append(host_copy(values[::step]))
    return excerpt


def are_close(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    """Returns whether the relative error is within the tolerance. NaN and infinities must lie at the same places."""
    if expected.shape != actual.shape:
        return False
    dtype = torch.complex128 if expected.is_complex() else torch.float64
    expected = expected.to(dtype)
    actual = actual.to(dtype)
    is_finite = expected.isfinite()
    if not torch.equal(is_finite, actual.isfinite()):
        return False
    return bool((expected - actual)[is_finite].norm() <= tolerance * expected[is_finite].norm())
