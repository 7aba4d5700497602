"""The measure of speed that a chart uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.tuning.advice import work_rate


@dataclass(frozen=True)
class Speed:
    unit: str
    of: Callable[[Row], float]

    def text(self, row: Row) -> str:
        return f"{units.rate(self.of(row))} {self.unit}"

    def at_time(self, row: Row, time_s: float | None) -> float | None:
        """The row's speed if its step took this long."""
        return time_s and self.of(row) * row["time_s"] / time_s


def speed_for(rows: Sequence[Row], across_chunks: bool) -> Speed:
    if rows[0]["realtime_factor"]:
        return Speed("seconds of audio a second", lambda row: row["realtime_factor"] or 0.0)
    if across_chunks:  # Items of two chunk sizes are not the same amount of work.
        return Speed("million input values a second", lambda row: work_rate(row) / 1e6)
    return Speed("items a second", lambda row: row["throughput"])
