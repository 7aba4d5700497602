"""A workload: the real calls of a module that are timed, checked and built for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bench_runner.portable.any_size import is_channels_last, resized
from bench_runner.portable.arguments import CallForm
from bench_runner.portable.shapes import ShapeRange, Shapes, Sizes, size_of

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Call:
    """One call of a module. A program takes its tensors alone, in order."""

    tensors: Inputs  # on the device, in the experiment's precision and layout
    form: CallForm | None = None  # the user's own arguments around them, with their names and plain values
    target: Tensor | None = None  # for the loss, if it does not depend on the output
    count: int = 1  # how often the call occurs in a row, as with micro-batches

    @property
    def shapes(self) -> list[list[int]]:
        return [list(x.shape) for x in self.tensors]

    @property
    def size(self) -> int:
        return size_of(self.shapes)

    def resized(self, shapes: Shapes) -> "Call":
        """Returns the call with its tensors cut or repeated to these shapes."""
        return replace(self, tensors=tuple(map(_resized, self.tensors, shapes)))

    def cloned(self) -> "Call":
        """Returns the call with copies of its tensors, since a model may change its input in place."""
        return replace(self, tensors=tuple(x.clone() for x in self.tensors))


@dataclass(frozen=True)
class Workload:
    """The calls that a module gets, in their order. They differ only in their tensors' sizes and values."""

    calls: Sequence[Call]
    is_whole_step: bool = True  # False where the user's step or `generate` makes the calls, perhaps several in a step.
    widened: ShapeRange | None = None  # the shapes of the calls, with room for those that the user may yet send

    @classmethod
    def of_tensors(cls, tensors: Sequence[Tensor], is_whole_step: bool = True) -> "Workload":
        """Returns the workload of one call with these positional arguments."""
        return cls([Call(tuple(tensors))], is_whole_step)

    @cached_property
    def shapes(self) -> ShapeRange:
        """The shapes that a program is to be built for."""
        return self.widened or ShapeRange.around([call.shapes for call in self.calls])

    @cached_property
    def example(self) -> Call:
        """A typical call: the one of the median size."""
        return sorted(self.calls, key=lambda call: call.size)[(len(self.calls) - 1) // 2]

    def call_at(self, sizes: Sizes) -> Call:
        """Returns a call with these sizes of the dynamic axes. Its values are a real call's, cut or repeated."""
        return self.example.resized(self.shapes.shapes_at(sizes))

    def cloned(self) -> "Workload":
        return replace(self, calls=[call.cloned() for call in self.calls])


def _resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    if is_channels_last(x):
        return resized(x, shape).contiguous(memory_format=torch.channels_last)
    return resized(x, shape)
