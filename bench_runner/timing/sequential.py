"""When a paired measurement may stop: a group-sequential design.

The pairs are looked at only at fixed counts. Each look spends a twentieth of the allowed chance of error, and the one
at the budget's end spends the rest. The chances sum to the whole, so the interval holds wherever the measurement stops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench_runner.timing.turns import Pair
from bench_runner.timing.verdict import CONFIDENCE, Ratio

LOOKS = (4, 6, 8, 11, 15, 20, 27, 36, 48, 64)
MOST_PAIRS = 100
_EACH_LOOK = 0.05
_FOR_TOTALS = 0.2  # of a look's chance of error. The rest is for the typical step.
_LEAST_GAP = 1.01  # between the two ratios, for the totals to speak
_SURELY_SAME = 1.01  # Stopping at `same`'s own 2% would leave differences of 1% unfound.
_OF_THE_DIFFERENCE, _WIDEST_REACH = 0.2, 0.1


@dataclass(frozen=True)
class StoppingRule:
    confidence: float = CONFIDENCE
    limit: float | None = None  # The slowdown that a gate allows. Otherwise it asks which side is faster.
    divides: float | None = None  # Or it asks only on which side of this the ratio lies.
    per_work: bool = False  # Whether to allow for steps of different sizes.

    def early_answer(self, pairs: Sequence[Pair], target: float) -> Ratio | None:
        """None if more pairs are needed. `target` is the half-width that suffices for any difference."""
        if len(pairs) not in LOOKS:
            return None
        ratio = self._ratio(pairs, _EACH_LOOK)
        return ratio if self._is_answered(ratio, target) else None

    def last_answer(self, pairs: Sequence[Pair], has_looked: bool = True) -> Ratio:
        return self._ratio(pairs, 1 - has_looked * _EACH_LOOK * sum(count < len(pairs) for count in LOOKS))

    def _is_answered(self, ratio: Ratio, target: float) -> bool:
        assert ratio.low and ratio.high
        if self.divides is not None:
            return not ratio.low <= self.divides <= ratio.high
        wanted = max(target, min(_WIDEST_REACH, _OF_THE_DIFFERENCE * abs(math.log(ratio.estimate))))
        is_exact = math.log(ratio.high / ratio.low) / 2 <= wanted
        if self.limit is not None:
            return ratio.rules_out(self.limit) or (
                is_exact and ratio.verdict == "slower" and ratio.low > 1 + self.limit
            )
        is_same = ratio.low > 1 / _SURELY_SAME and ratio.high < _SURELY_SAME
        return is_same or (is_exact and ratio.verdict in ("faster", "slower"))

    def _ratio(self, pairs: Sequence[Pair], spent: float) -> Ratio:
        """That of the typical step, which is far the steadier, unless the totals show that it misleads."""
        error = (1 - self.confidence) * spent
        typical = Ratio.of_pairs([pair.typical for pair in pairs], 1 - error * (1 - _FOR_TOTALS))
        total = Ratio.of_pairs([pair.total for pair in pairs], 1 - error * _FOR_TOTALS)
        gap = Ratio.of_pairs([pair.total / pair.typical for pair in pairs], 1 - error * _FOR_TOTALS)
        if typical.low is None or typical.high is None:
            return typical
        if gap.verdict in ("faster", "slower") and not 1 / _LEAST_GAP < gap.estimate < _LEAST_GAP:
            return replace(total, typical=typical.estimate)
        low, high = min(typical.low, total.estimate), max(typical.high, total.estimate)
        return Ratio(typical.estimate, low, high, total_high=total.high)
