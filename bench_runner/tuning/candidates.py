"""What `tune` chooses among."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from bench_runner.core.row import Row
from bench_runner.tuning.advice import work_rate


class Cost(IntEnum):
    """What it takes before a setting's first step."""

    NONE = 0
    EXPORT = 1
    COMPILE = 2


@dataclass(frozen=True)
class Traits:
    precision: str = "fp32"
    optimize: str = "default"
    variant: str = ""
    cost: Cost = Cost.NONE
    is_optional: bool = False  # The user has not listed it.


@dataclass(eq=False)
class Candidate:
    """One setting, and what is known of it. Sizes count in steps."""

    index: int  # of its experiment
    name: str
    traits: Traits = field(default_factory=Traits)
    tweaks: dict[str, Any] = field(default_factory=dict)  # such as fewer threads, on top of that experiment
    probes: dict[int, Row] = field(default_factory=dict)
    smallest: int | None = None  # that does not fail
    largest: int | None = None
    best: int | None = None  # the fitting size with the highest throughput
    gain: float = 0.0  # its throughput over that of the user's own setting, if its output is right
    dropped: str | None = None
    skipped: str | None = None  # why it was never tried

    @property
    def row(self) -> Row:
        assert self.best is not None
        return self.probes[self.best]


@dataclass(frozen=True)
class Rival:
    candidate: Candidate
    size: int
    is_final: bool = False  # The run is to confirm an answer.

    @property
    def row(self) -> Row:
        return self.candidate.probes[self.size]

    def gain_of(self, row: Row) -> float:
        """Its throughput over this one's, from their pairs if it has any."""
        return float(row["speedup"] or work_rate(row) / work_rate(self.row))


# Predicts the largest size that fits in memory, if it can.
Guess = Callable[[Candidate], int | None]
# Runs a stored experiment. With a rival it is also verified and compared.
Probe = Callable[[Candidate, int, Rival | None], Row]
