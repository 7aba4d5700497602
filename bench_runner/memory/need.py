"""Whether a predicted peak fits in a limit."""

from dataclasses import dataclass
from typing import Literal

from bench_runner.core.row import Row
from bench_runner.devices.spec import ASSUMED_CONTEXT_BYTES
from bench_runner.memory.extrapolation import Prediction
from bench_runner.store.settings import ran_on

Fits = Literal["yes", "no", "unsure"]
_CACHE = 0.2  # what CUDA's allocator may reserve beyond the peak, as a share of it
_MALLOC = 1 / 3  # likewise what malloc may keep


@dataclass(frozen=True)
class Overhead:
    """What the device must hold beside the peak."""

    least_bytes: int = 0
    most_bytes: int = 0
    cache: float = 0.0
    counts_python: bool = False

    @classmethod
    def on_a_card(cls, context_bytes: int | None) -> "Overhead":
        return cls(context_bytes or 0, context_bytes or ASSUMED_CONTEXT_BYTES, _CACHE)

    @classmethod
    def of_a_process(cls, process_bytes: int, track_bytes: int) -> "Overhead":
        """`process_bytes` is what a probe's process held beside its tensors."""
        held = process_bytes + track_bytes
        return cls(held, held, _MALLOC, counts_python=True)

    def needed(self, prediction: Prediction) -> tuple[int, int]:
        most = round(prediction.high_bytes * (1 + self.cache)) + self.most_bytes
        if self.counts_python:
            most += prediction.python_bytes
        return prediction.low_bytes + self.least_bytes, most

    def fits(self, prediction: Prediction, limit_bytes: int) -> Fits:
        low, high = self.needed(prediction)
        if low > limit_bytes:
            return "no"
        return "yes" if high <= limit_bytes and not prediction.doubt else "unsure"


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
