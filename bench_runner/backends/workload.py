"""A workload: the real calls of a module that are timed, checked and built for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from bench_runner.portable.arguments import CallForm

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Call:
    """One call of a module. A program takes its tensors alone, in order."""

    tensors: Inputs  # on the device, in the experiment's precision and layout
    form: CallForm | None = None  # the user's own arguments around them, with their names and plain values
    target: Tensor | None = None  # for the loss, if it does not depend on the output
    count: int = 1  # how often the call occurs

    @property
    def shapes(self) -> list[list[int]]:
        return [list(x.shape) for x in self.tensors]

    def cloned(self) -> "Call":
        """Returns the call with copies of its tensors, since a model may change its input in place."""
        return replace(self, tensors=tuple(x.clone() for x in self.tensors))


@dataclass(frozen=True)
class Workload:
    """The calls that a module gets. Every workload has one shape so far, and so one call."""

    calls: Sequence[Call]
    is_whole_step: bool = True  # False where the user's step or `generate` makes the calls, perhaps several in a step.

    @classmethod
    def of_tensors(cls, tensors: Sequence[Tensor], is_whole_step: bool = True) -> "Workload":
        """Returns the workload of one call with these positional arguments."""
        return cls([Call(tuple(tensors))], is_whole_step)

    @property
    def example(self) -> Call:
        """The call that a program is traced or compiled on, which is the most frequent."""
        return max(self.calls, key=lambda call: call.count)

    def cloned(self) -> "Workload":
        return replace(self, calls=[call.cloned() for call in self.calls])
