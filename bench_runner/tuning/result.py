"""What a search found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bench_runner.core.row import Row
from bench_runner.tuning.batches import LargerBatch
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.front import Point

NOTHING_FITS = "No setting fits, even at the smallest size that works."
NOTHING_RAN = "No setting ran at any size that was tried."


@dataclass(frozen=True)
class Score:
    """How a setting does on labelled data."""

    name: str  # the column, such as top1_accuracy
    value: float
    change: float  # against the baseline


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    candidates: Sequence[Candidate]  # also those that were skipped, and the tweaks that were tried
    winner: Row | None = None  # the run that confirmed the answer
    note: str = ""  # why there is no answer, or why a faster setting is not the answer
    front: Sequence[Point] = ()  # the Pareto front, fastest first
    baseline: Point | None = None
    scores: Mapping[str, Score] = field(default_factory=dict)  # by the run_id of a point
    batches: list[LargerBatch] = field(default_factory=list)
    hints: Sequence[str] = ()  # how the user can widen the search
    elapsed_s: float = 0.0
