"""How a model that is wholly one part is called, as plain data. This module imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy


@dataclass(frozen=True)
class Guard:
    """An assertion on one output of the part."""

    output: int
    test: Literal["all", "finite", "not_nan"]  # what must hold for every value of that output
    message: str

    def check(self, value: Any) -> None:
        if self.test == "finite":
            value = numpy.isfinite(value)
        elif self.test == "not_nan":
            value = value == value
        if not value.all():
            raise RuntimeError(self.message)  # as torch's own assertion does


@dataclass(frozen=True)
class Wiring:
    """All that the glue does, if it only calls one part and asserts something of its outputs."""

    inputs: Sequence[int]  # for each input of the part, its place among the model's tensors
    values: Sequence[int]  # for each value that the glue returns, its place among the part's outputs
    guards: Sequence[Guard]
