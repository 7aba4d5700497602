"""What the observer in a script hands to the supervisor."""

from dataclasses import dataclass
from typing import Any, Literal

# product: a matrix product, convolution, attention, RNN or FFT
# light:   any other kernel whose work is known
# unknown: a kernel whose work is not known
# python:  time outside any kernel
# wait:    communication with other ranks, and waiting for them
# unseen:  time after the recording of operators was cut short
Category = Literal["product", "light", "unknown", "python", "wait", "unseen"]

OUTSIDE = "(outside modules)"  # in the place of a module's name, such as for the backward pass of a functional loss
WAITING = "(waiting for other ranks)"  # likewise
COMPILED = "compiled code"  # in the place of an operator's name


@dataclass(kw_only=True)
class Cost:
    """What one layer spent in one direction on one operator, or outside kernels."""

    module: str
    name: str
    kind: str
    is_backward: bool
    category: Category
    operator: str = ""
    device: str = ""
    dtype: str = ""  # that a product computes in
    time_s: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    launches: float = 0.0  # of a kernel on a CPU, that `time_s` holds
    calls: float = 0.0  # of the layer
    operators: float = 0.0  # that the layer's own code called

    @property
    def layer(self) -> tuple[str, str, str]:
        return self.module, self.name, self.kind

    @property
    def key(self) -> tuple[Any, ...]:
        return *self.layer, self.is_backward, self.category, self.operator, self.device, self.dtype


@dataclass(kw_only=True)
class InspectedStep:
    index: int  # among all the script's steps
    typical_for: list[str]  # the modules that nearly every step calls just as this one did
    costs: list[Cost]


@dataclass(kw_only=True)
class Runtime:
    """What a process needs in order to compute as the script did."""

    python: str
    torch_folder: str
    environment: dict[str, str]  # the variables that steer torch's libraries
    cores: list[int]  # empty if unknown
    threads: int


@dataclass(kw_only=True)
class Observed:
    """What one process has seen."""

    runtime: Runtime | None  # None if no step was inspected
    steps: int
    inspected: list[InspectedStep]
    obstacle: str | None  # why a step could not be inspected


def parse_observed(plain: dict[str, Any]) -> Observed:
    """Undoes `dataclasses.asdict`."""
    runtime = None
    if plain["runtime"]:
        runtime = Runtime(**plain["runtime"])
    inspected = []
    for step in plain["inspected"]:
        costs = [Cost(**cost) for cost in step["costs"]]
        inspected.append(InspectedStep(index=step["index"], typical_for=step["typical_for"], costs=costs))
    return Observed(runtime=runtime, steps=plain["steps"], inspected=inspected, obstacle=plain["obstacle"])
