"""What the watcher hands to the rules, for each process that runs steps."""

from dataclasses import dataclass, field
from typing import Any

from bench_runner.profiling.profile import Phase


@dataclass(frozen=True)
class Frame:
    """A frame of the user's own code."""

    file: str
    line: int
    function: str


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The host's time in one stack, summed over the timed steps."""

    phase: Phase
    stack: tuple[Frame, ...]  # the innermost first
    callee: str | None  # the library function that the innermost frame calls, such as `torch.serialization.save`
    time_s: float


@dataclass(frozen=True, kw_only=True)
class Evidence:
    rank: int
    timed_s: float  # of the timed steps
    observed: Any  # the result of `FindingsObserver`
    samples: list[Sample]  # of every phase
    worker_samples: list[Sample] = field(default_factory=list)  # of its loaders' workers, while they make batches
    device_idle_share: float | None = None  # the share of a step in which no kernel ran; None on a CPU
