"""Whether a predicted peak fits in a limit."""

from dataclasses import dataclass
from typing import Literal

from bench_runner.analysis.extrapolation import Prediction
from bench_runner.specs.devices import ASSUMED_CONTEXT_BYTES

Fits = Literal["yes", "no", "unsure"]
_CACHE = 0.2  # what CUDA's allocator may reserve beyond the peak, as a share of it


@dataclass(frozen=True)
class Overhead:
    """What the device must hold beside the peak."""

    least_bytes: int = 0
    most_bytes: int = 0
    cache: float = 0.0

    @classmethod
    def on_a_card(cls, context_bytes: int | None) -> "Overhead":
        return cls(context_bytes or 0, context_bytes or ASSUMED_CONTEXT_BYTES, _CACHE)

    def needed(self, prediction: Prediction) -> tuple[int, int]:
        return prediction.low_bytes + self.least_bytes, round(
            prediction.high_bytes * (1 + self.cache)
        ) + self.most_bytes

    def fits(self, prediction: Prediction, limit_bytes: int) -> Fits:
        low, high = self.needed(prediction)
        return "yes" if high <= limit_bytes else "no" if low > limit_bytes else "unsure"
