"""What a device must have for a measured or a predicted peak, and whether that fits in a limit."""

from dataclasses import dataclass
from typing import Literal

from bench_runner.core.columns import Figures
from bench_runner.core.row import Row
from bench_runner.devices.spec import ASSUMED_CONTEXT_BYTES
from bench_runner.memory.extrapolation import Prediction
from bench_runner.store.settings import ran_on

Fits = Literal["yes", "no", "unsure"]
_CUDA_CACHE_SHARE = 0.2  # what CUDA's allocator may reserve beyond the peak, as a share of it
_MALLOC_SHARE = 1 / 3  # likewise what malloc may keep


@dataclass(frozen=True)
class Overhead:
    """What the device must hold beside the peak."""

    least_bytes: int = 0
    most_bytes: int = 0
    cache_share: float = 0.0  # what the allocator may keep on top, as a share of the peak
    counts_python: bool = False  # whether NumPy's and Python's memory is on the same device

    @classmethod
    def on_a_card(cls, context_bytes: int | None) -> "Overhead":
        return cls(context_bytes or 0, context_bytes or ASSUMED_CONTEXT_BYTES, _CUDA_CACHE_SHARE)

    @classmethod
    def of_a_process(cls, process_bytes: int, track_bytes: int) -> "Overhead":
        """`process_bytes` is what a probe's process held beside its tensors."""
        held = process_bytes + track_bytes
        return cls(held, held, _MALLOC_SHARE, counts_python=True)

    def needed(self, prediction: Prediction) -> tuple[int, int]:
        """Returns the least and the most that the device must have."""
        most = round(prediction.high_bytes * (1 + self.cache_share)) + self.most_bytes
        if self.counts_python:
            most += prediction.python_bytes
        return prediction.low_bytes + self.least_bytes, most

    def fits(self, prediction: Prediction, limit_bytes: int) -> Fits:
        low, high = self.needed(prediction)
        if low > limit_bytes:
            return "no"
        if high <= limit_bytes and not prediction.doubt:
            return "yes"
        return "unsure"


def device_memory(row: Row) -> int:
    """Returns the memory that tells settings apart: on a CPU the tensors, and on CUDA all that the card holds.

    Where a runtime's memory cannot be measured, that of its whole process bounds it.
    """
    if ran_on(row).is_accelerator:
        return card_memory(row)
    if row["peak_memory_bytes"] is not None:
        return row["peak_memory_bytes"]
    assert row["resident_memory_bytes"] is not None
    return row["resident_memory_bytes"]


def card_memory(columns: Row | Figures) -> int:
    """Returns all that a card holds for a process: the allocator's reserve, and what lies outside it."""
    reserved_bytes = columns["reserved_memory_bytes"]
    assert reserved_bytes is not None
    if columns["context_memory_bytes"]:  # It has all that lies outside torch's allocator.
        return reserved_bytes + columns["context_memory_bytes"]
    return reserved_bytes + (columns.get("unseen_memory_bytes") or 0) + ASSUMED_CONTEXT_BYTES


def memory_needed(row: Row) -> int:
    """Returns what a card or a container must have. On a CPU that is the whole process."""
    if ran_on(row).is_accelerator:
        return card_memory(row)
    return max(device_memory(row), row.get("process_memory_bytes") or 0)
