"""What stays in torch of a graph that was cut: Python code that calls operators and the parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

RunPart = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Glue:
    source: str  # of `forward(self, parts, constants, *inputs)`, which returns a list
    names: dict[str, Any]  # its globals
    constants: list[Any]
    keeps_state: bool = False  # A call writes to the constants.

    def around(self, parts: Sequence[RunPart]) -> Callable[..., list[Any]]:
        """The whole graph as a function, which calls `parts` for what the runtime computes."""
        names = dict(self.names)
        exec(compile(self.source, "<exported glue>", "exec"), names)
        return partial(names.pop("forward"), None, parts, self.constants)
