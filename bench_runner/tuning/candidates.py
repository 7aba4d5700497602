"""What a search chooses among, and what it has learnt of each."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, StrEnum, auto
from typing import Any, Self

from bench_runner.config.labels import optimize_label
from bench_runner.config.variants import as_typed
from bench_runner.core.row import Row
from bench_runner.tuning.advice import work_rate

# The tweaks that change a candidate's setting. All others are variants.
BY_LENGTH = "optimize.by_length"
ROUTES = "optimize.routes"
SETTING_TWEAKS = (BY_LENGTH, ROUTES)


class Cost(IntEnum):
    """What it takes before a setting's first step."""

    NONE = 0
    EXPORT = 1
    COMPILE = 2


@dataclass(frozen=True)
class Traits:
    """What is known of a setting before it has run."""

    precision: str = "fp32"
    optimize: str = "default"
    variant: str = ""
    cost: Cost = Cost.NONE
    is_optional: bool = False  # The user has not asked for it.
    computes_in: str = "fp32"
    is_too_coarse: bool = False  # Its type's rounding alone breaks the limit on quality.
    mode: str = "eager"
    takes_any_size: bool = True


class Skip(StrEnum):
    """Why a candidate was never tried. Each value completes "Not tried, since ..."."""

    NO_TIME = "the budget has no time for it"
    NO_BF16 = "this CPU has no bf16 instructions"
    TOO_COARSE = "its type cannot meet the limit on quality"
    ONE_SIZE_ONLY = "its mode takes calls of only one size"
    NO_IMAGES = "the model has no convolutions or images to lay out"
    UNTRAINED = "the weights are untrained"
    VARIANT_LOST = "its variant has lost in plain PyTorch"
    MODE_FAILED = "its mode does not run in fp32"
    MODE_BEHIND = "its mode is too far behind in fp32"
    PRECISION_LOST = "its precision is slow or wrong in plain PyTorch"
    COMPILE_LOST = "another way to compile it has clearly lost"
    TOO_FAR_TO_COMPILE = "it is too far behind for compiling to catch up"


class DropCause(Enum):
    FAILED = auto()
    OUT_OF_TIME = auto()
    UNVERIFIED = auto()
    LOSES_QUALITY = auto()
    BREAKS_LIMIT = auto()  # on memory or latency
    NO_FASTER = auto()  # than the setting that it is a tweak of, or than the answer
    CLEARLY_SLOWER = auto()
    NOT_CONFIRMED = auto()


@dataclass(frozen=True)
class Drop:
    """Why a candidate that was tried is out of the race."""

    cause: DropCause
    text: str  # for the user

    @classmethod
    def for_failure(cls, row: Row) -> Self:
        return cls(DropCause.FAILED, f"{row['status']}: {row['error']}")


OUT_OF_TIME = Drop(DropCause.OUT_OF_TIME, "its probe did not end within the budget")


@dataclass(eq=False)
class Candidate:
    """One setting, and what is known of it. Sizes count in steps."""

    index: int  # of its experiment in the plan
    plain_name: str  # without its tweaks
    traits: Traits = field(default_factory=Traits)
    tweaks: dict[str, Any] = field(default_factory=dict)  # such as fewer threads, on top of that experiment
    probes: dict[int, Row] = field(default_factory=dict)  # by size, in the order in which they ran
    smallest: int | None = None  # the smallest size that does not fail
    largest: int | None = None  # the largest size that fits
    best: int | None = None  # the fitting size with the highest throughput
    gain: float = 0.0  # its throughput over the baseline's, if its output is right
    dropped: Drop | None = None
    skipped: Skip | None = None
    cut_off_after_s: float = 0.0  # if the budget has ended its first probe

    @property
    def name(self) -> str:
        optimize = {key.removeprefix("optimize."): value for key, value in self.tweaks.items()}
        added = optimize_label({"optimize": {"mode": "eager", "channels_last": False, **optimize}})
        label = "+".join(part for part in (self.traits.optimize, added) if part != "default") or "default"
        name = self.plain_name.replace(f" {self.traits.optimize}", f" {label}", 1)
        return f"{name} {as_typed(self.variant_tweaks)}".strip()

    @property
    def variant_tweaks(self) -> dict[str, Any]:
        return {key: value for key, value in self.tweaks.items() if key not in SETTING_TWEAKS}

    @property
    def lacked_time(self) -> bool:
        return self.skipped is Skip.NO_TIME or self.dropped == OUT_OF_TIME

    def tweaked(self, tweaks: dict[str, Any]) -> "Candidate":
        """Returns a new candidate with these tweaks on top of its own. None takes one away."""
        merged = {key: value for key, value in (self.tweaks | tweaks).items() if value is not None}
        return Candidate(self.index, self.plain_name, self.traits, merged)

    @property
    def row(self) -> Row:
        """Its probe at its best size."""
        assert self.best is not None
        return self.probes[self.best]


@dataclass(frozen=True)
class Baseline:
    """The candidate and the size that a probe is compared with: the user's own setting, unless that does not run."""

    candidate: Candidate
    size: int

    @property
    def row(self) -> Row:
        return self.candidate.probes[self.size]

    def gain_of(self, row: Row) -> float:
        """Returns the row's throughput over the baseline's, from their pairs if it has any."""
        return row["speedup"] or work_rate(row) / work_rate(self.row)
