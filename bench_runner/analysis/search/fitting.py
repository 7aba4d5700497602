"""Whether a probe stays within the limits on memory and latency, and the largest size that does."""

from collections.abc import Callable
from dataclasses import dataclass

from bench_runner import units
from bench_runner.analysis.settings import ran_on
from bench_runner.specs.devices import ASSUMED_CONTEXT_BYTES
from bench_runner.status import Status
from bench_runner.store.rows import Row

_MOST_GUESSES = 4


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


def device_memory(row: Row) -> int:
    """What tells settings apart: on a CPU the tensors, and on CUDA all that the card holds.

    Where a runtime's memory cannot be measured, that of its whole process bounds it.
    """
    peak = row["peak_memory_bytes"]
    if not ran_on(row).is_accelerator:
        return int(row["resident_memory_bytes"] if peak is None else peak)
    if row["context_memory_bytes"]:  # It has all that lies outside torch's allocator.
        return int(row["reserved_memory_bytes"] + row["context_memory_bytes"])
    return int(row["reserved_memory_bytes"] + (row.get("unseen_memory_bytes") or 0) + ASSUMED_CONTEXT_BYTES)


def memory_needed(row: Row) -> int:
    """What a card or a container must have. On a CPU that is the whole process."""
    if ran_on(row).is_accelerator:
        return device_memory(row)
    return max(device_memory(row), row.get("process_memory_bytes") or 0)


def is_too_large(row: Row) -> bool:
    return row["status"] in (Status.OOM, Status.TIMEOUT) or "SIGKILL" in (row["error"] or "")


def has_failed(row: Row) -> bool:
    """In a way that does not tell whether its size was too large, too small or not to blame."""
    return row["status"] != Status.OK and not is_too_large(row)


def largest_that_fits(
    fits: Callable[[int], bool], start: int, least: int, most: int, guess: Callable[[], int | None] = lambda: None
) -> int | None:
    """Doubles or halves from `start` until the answer is bracketed, then bisects. `guess` may save most of that."""
    low, high, size = least - 1, most + 1, start  # low fits and high does not, if they were tried at all
    guesses = 0
    while high - low > 1:
        low, high = (size, high) if fits(size) else (low, size)
        size = min(2 * low, most) if high > most else max(least, (low + high) // 2)
        if guesses < _MOST_GUESSES and (guessed := guess()) and low <= guessed < (size if high > most else high):
            size, guesses = max(guessed, low + 1), guesses + 1
    return low if low >= least else None
