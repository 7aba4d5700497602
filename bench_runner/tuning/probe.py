"""The seam between the search and the measurements: what the search asks for, and of whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from bench_runner.core.row import Row
from bench_runner.tuning.candidates import Baseline, Candidate

# Tweaks to try in turn, for as long as each is right and gains. A tweak maps config keys to values.
Ladder = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Probe:
    """A request to measure one candidate at one size."""

    candidate: Candidate
    size: int  # in steps
    baseline: Baseline | None = None  # With one, the candidate is also verified and compared with it.
    confirms: bool = False  # whether the run is to confirm an answer, with the whole check and fresh pairs


class Prober(Protocol):
    """Measures for a search, and tells it what depends on the model."""

    def run(self, probe: Probe) -> Row:
        """Returns the probe's row. Raises OutOfTime if the budget cuts it off."""

    def is_stored(self, probe: Probe) -> bool:
        """Whether the probe has run before, so that its row costs no time."""

    def predict_largest(self, candidate: Candidate) -> int | None:
        """Returns the largest size that is predicted to fit in memory, once the candidate's probes can tell."""

    def ladders(self) -> Sequence[Ladder]:
        """Returns the tweaks that apply to the model. They are known once a probe has run."""

    def score_drop(self, row: Row, baseline_row: Row) -> str | None:
        """Returns how the row's setting scores on labelled data, if that is too far below the baseline's."""
