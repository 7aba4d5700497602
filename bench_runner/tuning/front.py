"""The points that no other beats in speed, quality and memory at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.memory.need import device_memory
from bench_runner.verify.loss import Objection

_ROUNDING = 1e-4  # Errors below this count as equal.
_BROKEN = 0.5  # An error above this is no trade of quality.
_SAME_MEMORY, _SAME_ERROR = 1.1, 1.25


@dataclass(frozen=True)
class Point:
    name: str
    row: Row
    gain: float
    beyond: str | None = None  # the limit that it breaks
    objection: Objection | None = None  # if that is one on quality

    @property
    def error(self) -> float:
        return float(max(self.row["relative_error"] or 0, _ROUNDING))

    def beats(self, other: "Point") -> bool:
        return (
            self.gain > other.gain
            and self.error <= _SAME_ERROR * other.error
            and device_memory(self.row) <= _SAME_MEMORY * device_memory(other.row)
            and (other.beyond is not None or self.beyond is None)
        )


def front(points: Sequence[Point], always: Sequence[Point]) -> list[Point]:
    """The fastest first. Points beyond a limit show what a wider one would give."""
    sound = [point for point in points if point.error < _BROKEN]
    kept = [point for point in sound if not any(other.beats(point) for other in (*always, *sound))]
    return sorted([*always, *kept], key=lambda point: -point.gain)
