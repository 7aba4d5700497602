"""The glue of a model that is wholly in one runtime, as plain data. This module imports no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Test = Literal["true", "finite", "number"]
_TESTS: dict[Test, Callable[[Any], bool]] = {
    "true": bool,
    "finite": math.isfinite,
    "number": lambda value: not math.isnan(value),
}


@dataclass(frozen=True)
class WholeCall:
    """How to call a model's only part, with tensors or with NumPy arrays."""

    inputs: Sequence[int]  # for each input of the part, its place among the call's tensors
    values: Sequence[int]  # for each value that `OutputForm.rebuild` takes, its place among the part's outputs
    conditions: Sequence[tuple[int, Test, str]]  # a scalar's place among the part's outputs, its test and the message

    def values_in(self, outputs: Sequence[Any]) -> list[Any]:
        """Returns the graph's values among the part's outputs. Raises RuntimeError if a guard fails."""
        for place, test, message in self.conditions:
            if not _TESTS[test](outputs[place].item()):
                raise RuntimeError(message)
        return [outputs[place] for place in self.values]
