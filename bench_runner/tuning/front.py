"""The Pareto front: the points that no other beats in speed, quality and memory at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.memory.need import device_memory
from bench_runner.verify.loss import Objection

_ROUNDING_ERROR = 1e-4  # Errors below this count as equal.
_BROKEN_ERROR = 0.5  # An error above this is no trade of quality.
# Figures within these ratios count as equal.
_SAME_MEMORY = 1.1
_SAME_ERROR = 1.25


@dataclass(frozen=True)
class Point:
    """One measured setting at one size."""

    name: str
    row: Row
    gain: float  # its throughput over the baseline's
    beyond: str | None = None  # the limit that it breaks
    objection: Objection | None = None  # what it loses, if that limit is on quality

    @property
    def error(self) -> float:
        """Its outputs' relative error, or in free decoding its word error."""
        if self.row.get("text_agreement") is not None:
            return max(self.row["word_error"] or 0, _ROUNDING_ERROR)
        return max(self.row["relative_error"] or 0, _ROUNDING_ERROR)

    def beats(self, other: "Point") -> bool:
        return (
            self.gain > other.gain
            and self.error <= _SAME_ERROR * other.error
            and device_memory(self.row) <= _SAME_MEMORY * device_memory(other.row)
            and (other.beyond is not None or self.beyond is None)
        )


def pareto_front(points: Sequence[Point], always_shown: Sequence[Point]) -> list[Point]:
    """Returns the unbeaten points, the fastest first. Those beyond a limit show what a wider one would give."""
    sound = [point for point in points if point.error < _BROKEN_ERROR]
    unbeaten = [point for point in sound if not any(other.beats(point) for other in (*always_shown, *sound))]
    return sorted([*always_shown, *unbeaten], key=lambda point: -point.gain)
