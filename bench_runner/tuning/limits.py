"""Whether a probe stays within the limits on memory and latency, and the largest size that does."""

from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.memory.need import memory_needed
from bench_runner.status import Cause, Status
from bench_runner.store.settings import ran_on


@dataclass(frozen=True)
class Limits:
    memory_bytes: int | None = None
    latency_s: float | None = None

    def broken_by(self, row: Row) -> str | None:
        """Why a probe does not fit, or None if it does."""
        if row["status"] != Status.OK:
            return str(row["status"])
        if self.memory_bytes and memory_needed(row) > self.memory_bytes:
            return f"needs {units.size(memory_needed(row))}{'' if ran_on(row).is_accelerator else ' with its process'}"
        if self.latency_s and row["time_p99_s"] > self.latency_s:
            return f"p99 of {units.seconds(row['time_p99_s'])}"
        return None


def is_too_large(row: Row) -> bool:
    return row["status"] in (Status.OOM, Status.TIMEOUT) or row["cause"] == Cause.KILLED


def has_failed(row: Row) -> bool:
    """In a way that does not tell whether its size was too large, too small or not to blame."""
    return row["status"] != Status.OK and not is_too_large(row)
