"""Whether a probe stays within the limits on memory and latency."""

from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.memory.need import memory_needed
from bench_runner.status import Cause, Status
from bench_runner.store.settings import ran_on


@dataclass(frozen=True)
class Limits:
    """`--max-memory` and `--max-latency`."""

    memory_bytes: int | None = None
    latency_s: float | None = None

    def broken_by(self, row: Row) -> str | None:
        """Returns why a probe does not fit, or None if it does."""
        if row["status"] != Status.OK:
            return str(row["status"])
        if self.memory_bytes and memory_needed(row) > self.memory_bytes:
            needs = f"needs {units.size(memory_needed(row))}"
            if ran_on(row).is_accelerator:
                return needs
            return f"{needs} with its process"
        if self.latency_s and p99_latency_s(row) > self.latency_s:
            return f"p99 of {units.seconds(p99_latency_s(row))}"
        return None


@dataclass(frozen=True)
class MemoryBound:
    """What a predicted size has to fit in: the tightest of `--max-memory`, `memory_limit` and the card's size."""

    limit_bytes: int
    counts_process: bool  # `--max-memory` is the size of a container, so on a CPU the whole process counts.


def p99_latency_s(row: Row) -> float:
    """Returns the 99th percentile of a step, or in a replay of a call."""
    return row.get("call_p99_s") or row["time_p99_s"]


def has_failed(row: Row) -> bool:
    """Whether a probe failed in a way that does not tell if its size was too large, too small or not to blame."""
    if row["status"] in (Status.OK, Status.OOM, Status.TIMEOUT):
        return False
    return row["cause"] != Cause.KILLED
