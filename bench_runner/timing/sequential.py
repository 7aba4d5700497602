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
# A difference is known well enough once its interval reaches this share of it either way, and no further than the next.
_OF_THE_DIFFERENCE = 0.2
_WIDEST_REACH = 0.1
_FURTHER_PAIRS = 2
_CLEAR_GAIN = 1.1


@dataclass(frozen=True)
class StoppingRule:
    """What a paired measurement is to find out, and so when it has enough pairs. By default: which side is faster."""

    confidence: float = CONFIDENCE
    limit: float | None = None  # For a gate: whether B's slowdown is within this share.
    divides: float | None = None  # For a bisection: on which side of this the ratio lies.
    per_work: bool = False  # Whether to allow for steps of different sizes.

    def early_answer(self, pairs: Sequence[Pair], target: float) -> Ratio | None:
        """Returns the ratio, or None if more pairs are needed. `target` is a half-width that always suffices."""
        if len(pairs) not in LOOKS:
            return None
        ratio = self._ratio(pairs, _EACH_LOOK)
        if self._is_answered(ratio, target):
            return ratio
        return None

    def last_answer(self, pairs: Sequence[Pair], has_looked: bool = True) -> Ratio:
        """Returns the ratio, with all the chance of error that earlier looks have left."""
        return self._ratio(pairs, _error_left(len(pairs), has_looked))

    def confirming_answer(self, pairs: Sequence[Pair], planned: int, has_looked: bool = False) -> Ratio | None:
        """Returns the ratio after the planned pairs, unless they leave a clear gain unproven. Then two more are taken.

        Three pairs with one outlier prove not even a twofold gain. Each of the two looks spends half of the error left.
        """
        if len(pairs) not in (planned, planned + _FURTHER_PAIRS):
            return None
        ratio = self._ratio(pairs, _error_left(planned, has_looked) / 2)
        if len(pairs) == planned and ratio.verdict == "inconclusive" and ratio.estimate < 1 / _CLEAR_GAIN:
            return None
        return ratio

    def _is_answered(self, ratio: Ratio, target: float) -> bool:
        assert ratio.low and ratio.high
        if self.divides is not None:
            return not ratio.low <= self.divides <= ratio.high
        wanted_reach = max(target, min(_WIDEST_REACH, _OF_THE_DIFFERENCE * abs(math.log(ratio.estimate))))
        is_exact = math.log(ratio.high / ratio.low) / 2 <= wanted_reach
        if self.limit is not None:
            is_over_limit = ratio.verdict == "slower" and ratio.low > 1 + self.limit
            return ratio.rules_out(self.limit) or (is_exact and is_over_limit)
        is_same = ratio.low > 1 / _SURELY_SAME and ratio.high < _SURELY_SAME
        return is_same or (is_exact and ratio.is_different)

    def _ratio(self, pairs: Sequence[Pair], error_share: float) -> Ratio:
        """Returns the ratio of the typical step, which is far the steadier, unless the totals show that it misleads.

        It spends that share of the allowed chance of error.
        """
        error = (1 - self.confidence) * error_share
        typical = Ratio.of_pairs([pair.typical for pair in pairs], 1 - error * (1 - _FOR_TOTALS))
        if typical.low is None or typical.high is None:
            return typical
        total = Ratio.of_pairs([pair.total for pair in pairs], 1 - error * _FOR_TOTALS)
        gap = Ratio.of_pairs([pair.total / pair.typical for pair in pairs], 1 - error * _FOR_TOTALS)
        if gap.is_different and not 1 / _LEAST_GAP < gap.estimate < _LEAST_GAP:
            return replace(total, typical=typical.estimate)
        return Ratio(
            typical.estimate,
            low=min(typical.low, total.estimate),
            high=max(typical.high, total.estimate),
            total_high=total.high,
        )


def _error_left(count: int, has_looked: bool) -> float:
    """Returns the share of the chance of error that the looks before that many pairs have not spent."""
    if not has_looked:
        return 1.0
    return 1 - _EACH_LOOK * sum(look < count for look in LOOKS)
