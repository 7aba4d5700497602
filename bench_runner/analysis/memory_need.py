"""Whether a predicted peak fits in a limit."""

from dataclasses import dataclass
from typing import Literal

from bench_runner.analysis.extrapolation import Prediction
from bench_runner.specs.devices import ASSUMED_CONTEXT_BYTES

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
