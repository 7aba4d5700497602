"""A ratio of two times, its interval, and what may be concluded from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row, Verdict
from bench_runner.timing.statistics import t_quantile

CONFIDENCE = 0.99
_LEAST_DIFFERENCE = 1.005
_SAME_WITHIN = 1.02
_ENOUGH_TO_TRIM = 7
_TRIMMED = 0.2  # of the pairs, at each end
_WIDEST_USEFUL = 10
_WIDEST = 50  # of a logarithm's interval, so that its ends stay finite and above zero


def says_nothing(low: float, high: float) -> bool:
    """Whether an interval is too wide for its ends to be worth reading, as from two or three noisy pairs."""
    return high > _WIDEST_USEFUL * low


def confidence_for(comparisons: int) -> float:
    """Returns each comparison's confidence by Bonferroni, so that the chance of any false verdict stays the same."""
    return 1 - (1 - CONFIDENCE) / max(1, comparisons)


@dataclass(frozen=True)
class Ratio:
    """B's time over A's."""

    estimate: float
    low: float | None = None
    high: float | None = None
    total_high: float | None = None  # If it is that of the typical step: the upper end for all steps together.
    typical: float | None = None  # If it is of all steps together: that of the typical step, which differs.

    @classmethod
    def of_pairs(cls, ratios: Sequence[float], confidence: float = CONFIDENCE) -> "Ratio":
        """Returns the trimmed mean of one ratio for each pair of processes, with Yuen's interval.

        The outer fifth at each end is trimmed, since a burst of noise can put a whole pair 10% off.
        """
        import numpy
        from scipy import stats  # which take a while to import

        logs = numpy.log(ratios)
        trim = _TRIMMED if len(ratios) >= _ENOUGH_TO_TRIM else 0.0
        centre = float(stats.trim_mean(logs, trim))
        if len(logs) < 2:
            return cls(math.exp(centre))
        # SciPy has Yuen's test only for two samples. Zeros as the second add no variance.
        test = stats.ttest_ind(logs - centre, numpy.zeros_like(logs), equal_var=False, trim=trim)
        reach = min(float(test.confidence_interval(confidence).high), _WIDEST)
        return cls(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))

    @classmethod
    def of_stored(cls, a: Row, b: Row, drift: float, confidence: float = CONFIDENCE) -> "Ratio":
        """Returns the ratio of rows measured at different times, with Welch's interval widened by `drift`."""
        estimate = b["time_s"] / a["time_s"]
        if a["time_low_s"] is None or b["time_low_s"] is None:
            return cls(estimate)
        variance_a = _standard_error(a) ** 2
        variance_b = _standard_error(b) ** 2
        variance = variance_a + variance_b
        reach = math.log1p(drift)
        if variance:
            freedom = variance**2 / (variance_a**2 / (a["processes"] - 1) + variance_b**2 / (b["processes"] - 1))
            reach = math.hypot(reach, t_quantile(freedom, confidence) * math.sqrt(variance))
        reach = min(reach, _WIDEST)
        return cls(estimate, estimate * math.exp(-reach), estimate * math.exp(reach))

    @property
    def most_slowdown(self) -> float | None:
        """The largest slowdown that the interval allows, as a share."""
        if self.high is None:
            return None
        return max(self.high, self.total_high or 0) - 1

    def rules_out(self, slowdown: float) -> bool:
        return self.most_slowdown is not None and self.most_slowdown <= slowdown

    @property
    def verdict(self) -> Verdict:
        """What B is, against A."""
        if self.low is None or self.high is None:
            return "inconclusive"
        if self.low > 1 and self.estimate > _LEAST_DIFFERENCE:
            return "slower"
        if self.high < 1 and self.estimate < 1 / _LEAST_DIFFERENCE:
            return "faster"
        if self.low > 1 / _SAME_WITHIN and self.high < _SAME_WITHIN:
            return "same"
        return "inconclusive"

    @property
    def is_different(self) -> bool:
        return self.verdict in ("faster", "slower")


def _standard_error(row: Row) -> float:
    """Returns that of the logarithm of the row's time, from its 95% interval."""
    assert row["time_low_s"] is not None and row["time_high_s"] is not None
    return math.log(row["time_high_s"] / row["time_low_s"]) / 2 / t_quantile(row["processes"] - 1, 0.95)
