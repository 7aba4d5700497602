"""Puts a model's output together from the values that a graph computes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench_runner.portable.assumptions import Assumption

COMPUTED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class OutputForm:
    """The structure of a model's output. A graph returns the output's values, and then one for each assumption."""

    skeleton: Any  # the output, with an empty tensor in each value's stead
    slots: dict[int, Tensor]  # those, by the value's place
    assumptions: tuple[Assumption, ...]
    is_returned_whole: bool  # The program returns just what the model does.

    def rebuild(self, values: Sequence[Any]) -> Any:
        for assumption, value in zip(reversed(self.assumptions), reversed(values), strict=False):
            assumption.check(value)
        if isinstance(self.skeleton, Tensor):
            return values[0]
        return copy.deepcopy(self.skeleton, {id(slot): values[place] for place, slot in self.slots.items()})

    def around(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a graph module so that it checks its assumptions, and returns what the model does."""
        if self.is_returned_whole:
            return program
        return lambda *inputs: self.rebuild([x for x in tree_leaves(program(*inputs)) if isinstance(x, COMPUTED)])
