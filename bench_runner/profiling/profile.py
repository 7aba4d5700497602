"""What `profile` finds. The fields are the keys of `--format json`."""

from dataclasses import dataclass, field
from enum import StrEnum


class Phase(StrEnum):
    LOADER = "loader"
    TRANSFER = "transfer"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    OTHER = "other"


class Bound(StrEnum):
    ARITHMETIC = "arithmetic"
    MEMORY = "memory"
    PYTHON = "python"
    NEITHER = "neither"  # Its kernels are far below both ceilings.


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str  # a stable name, such as `starved_loader`
    what: str
    file: str
    line: int
    share: float  # of the time after start-up
    fix: str


@dataclass(frozen=True, kw_only=True)
class ModuleProfile:
    """An outermost module."""

    name: str  # its class, with a number if several share that
    method: str
    file: str  # where it is called most
    line: int
    parameters: int
    calls: int
    shapes: list[list[list[int]]]  # of a call's tensors, for the commonest calls
    distinct_shapes: int
    time_s: float  # of all its forward calls
    share: float  # of the time after start-up


@dataclass(frozen=True, kw_only=True)
class Line:
    """A line of the user's, with its part of the phase `other`."""

    file: str
    line: int
    code: str
    callee: str | None  # the library function that it spends most of that time in
    share: float  # of the time after start-up


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """What a device reached in our own measurement, with the script's threads and in its precision."""

    device: str
    dtype: str
    threads: int | None
    flops_per_s: float
    bytes_per_s: float  # of main memory
    cache_bytes_per_s: float  # the best bandwidth, for data that fit in a cache


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer's own time and work in one step, without those of the layers within it."""

    module: str  # the outermost module's name
    name: str  # within that module
    kind: str  # its class
    forward_s: float
    backward_s: float
    python_s: float  # of forward_s + backward_s, outside any kernel
    calls: float
    operators: float = 0.0  # that its own code calls in the forward passes
    flops: float | None  # None if an operator's count is unknown
    bytes: float | None
    dtype: str  # of its ceilings
    compute_share: float | None  # of the device's ceiling
    bandwidth_share: float | None
    bound: Bound | None  # None if it cannot be told
    note: str | None = None  # why a figure is missing


@dataclass(frozen=True, kw_only=True)
class Span:
    """A stretch of the timeline. What lies between the spans is the phase `other`."""

    phase: Phase
    start_s: float  # since the launch
    duration_s: float
    thread: str
    step: int
    label: str  # such as the module's name


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One process that runs steps."""

    rank: int
    steps: int
    step_phases_s: dict[Phase, float]
    timeline: list[Span]  # of some steps in a row


@dataclass(frozen=True, kw_only=True)
class Profile:
    command: str
    has_finished: bool  # False if the script was stopped
    device: str
    startup_s: float
    watched_s: float  # from the start-up to the end of the last step
    ending_s: float = 0.0  # after the last step
    steps: int  # of one rank
    timed_steps: int = 0  # those that the phases come from
    step_phases_s: dict[Phase, float]  # the mean of a step
    modules: list[ModuleProfile]  # the costliest first
    lines: list[Line]
    ranks: list[Rank]  # one, unless the script is distributed
    layers: list[Layer] = field(default_factory=list)
    ceilings: list[Ceilings] = field(default_factory=list)
    utilisation: float | None = None  # the models' FLOPs a second, as a share of the ceiling
    findings: list[Finding] = field(default_factory=list)  # the largest first
    notes: list[str] = field(default_factory=list)  # on what could not be measured
