"""Searches the batch or chunk sizes of one candidate."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bench_runner.core.row import Row
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.status import Status
from bench_runner.tuning.advice import work_rate
from bench_runner.tuning.budget import Budget, OutOfTime, recurring_s
from bench_runner.tuning.candidates import OUT_OF_TIME, Baseline, Candidate, Drop, DropCause
from bench_runner.tuning.limits import Limits, has_failed
from bench_runner.tuning.probe import Probe, Prober

LEAST_GAIN = 1.04  # that makes a larger size or a tweak worth taking
_SHARE_FOR_BASELINE = 0.08  # of the budget, for the sizes of the user's own setting


@dataclass(frozen=True)
class SizeRange:
    """The sizes that a search may try. They count in steps."""

    least: int
    most: int
    key: str = "batch_size"
    step: int = 1
    surely_enough: int = 64  # A model that fails at every size up to this is taken to be broken.
    finds_largest: bool = True  # False raises a size only while the throughput rises.
    is_searched: bool = True  # False for a replay, whose calls keep their own sizes

    def at(self, size: int) -> str:
        """Returns what follows a candidate's name to give its size, which a replay does not have."""
        if not self.is_searched:
            return ""
        return f" at {self.label(size)}"

    def label(self, size: int) -> str:
        """Returns a size as it would be typed."""
        return f"{self.key}={size * self.step}"


class SizeSearch:
    """Fills in a candidate's `smallest`, `largest` and `best`.

    Where a method takes a baseline, None means that the candidate is to become the baseline, and runs alone.
    """

    def __init__(self, prober: Prober, sizes: SizeRange, limits: Limits, budget: Budget) -> None:
        self._prober = prober
        self._sizes = sizes
        self._limits = limits
        self._budget = budget
        self._surely_enough = min(sizes.most, max(sizes.surely_enough, 2 * sizes.least))

    def row_at(self, candidate: Candidate, size: int, baseline: Baseline | None = None) -> Row:
        """Returns the candidate's probe at that size, and runs it if there is none yet."""
        if size not in candidate.probes:
            candidate.probes[size] = self._prober.run(Probe(candidate, size, baseline))
        return candidate.probes[size]

    def fitting_sizes(self, candidate: Candidate) -> list[int]:
        """Returns the probed sizes that are within the limits, in the order in which they ran."""
        return [size for size, row in candidate.probes.items() if self._fits(row)]

    def find_smallest(self, candidate: Candidate) -> None:
        """Finds the smallest size that works, or drops the candidate.

        Batch normalisation cannot train on one item, and a convolution needs its kernel's length.
        """

        def may_be_too_small(size: int) -> bool:
            try:
                row = self.row_at(candidate, size)
            except OutOfTime:  # Then the search starts from the smallest size that was seen to work.
                return True
            return has_failed(row) and row["status"] != Status.UNSUPPORTED  # which blames the setting

        least = self._sizes.least
        largest_failing = largest_that_fits(may_be_too_small, least, least, self._surely_enough)
        size = least
        if largest_failing:
            size = min(largest_failing + 1, self._surely_enough)
        row = candidate.probes.get(size)
        if row is None:
            candidate.dropped = OUT_OF_TIME
            return
        if not has_failed(row):
            candidate.smallest = size
            return
        candidate.dropped = Drop.for_failure(row)
        if row["status"] == Status.ERROR:  # which is the model's own, so the other settings would only repeat it
            self._surely_enough = least

    def find_best(self, candidate: Candidate, baseline: Baseline | None) -> None:
        """Finds the fitting size with the highest throughput, or drops the candidate."""
        assert candidate.smallest is not None
        if self._sizes.finds_largest:
            self._find_largest(candidate, candidate.smallest)
        else:
            with suppress(OutOfTime):
                self._follow_throughput(candidate, candidate.smallest, baseline)
        if candidate.best is None:
            row = candidate.probes.get(candidate.smallest) or candidate.probes[min(candidate.probes)]
            subject = "the smallest size" if self._sizes.is_searched else "it"
            text = f"{subject} does not fit ({self._limits.broken_by(row)})"
            candidate.dropped = Drop(DropCause.BREAKS_LIMIT, text)
        elif baseline:
            candidate.gain = baseline.gain_of(candidate.row)

    def _fits(self, row: Row) -> bool:
        return self._limits.broken_by(row) is None

    def _find_largest(self, candidate: Candidate, smallest: int) -> None:
        """Above a size that works, any failure is a bound, as at the limit of a kernel's 32-bit indices."""
        candidate.largest = largest_that_fits(
            lambda size: self._fits(self.row_at(candidate, size)),
            start=max(self.fitting_sizes(candidate), default=max(candidate.probes)),
            least=smallest,
            most=self._sizes.most,
            guess=partial(self._prober.predict_largest, candidate),
        )
        candidate.best = max(
            self.fitting_sizes(candidate), key=lambda size: work_rate(candidate.probes[size]), default=None
        )

    def _follow_throughput(self, candidate: Candidate, smallest: int, baseline: Baseline | None) -> None:
        """Doubles or halves the size while that gains, and goes on up to a limit that stops it."""
        start = candidate.best or smallest
        if baseline and not candidate.best:  # It was screened at a size that breaks a limit.
            start = max(candidate.probes)
        size = start
        while not candidate.best and not self._improves(candidate, size, baseline) and size > smallest:
            size = max(size // 2, smallest)
        if not candidate.best:
            return
        size = self._double_while_it_gains(candidate, size, baseline)
        has_met_a_limit = not self._fits(candidate.probes[size])
        if has_met_a_limit and (candidate.best != start or start == smallest):
            self._approach_limit(candidate, size, baseline)
        # If no larger size was better than the first, a smaller one may be.
        size = start
        while candidate.best == size and size > smallest:
            size = max(size // 2, smallest)
            if not self._improves(candidate, size, baseline):
                break

    def _double_while_it_gains(self, candidate: Candidate, size: int, baseline: Baseline | None) -> int:
        """Returns the last size that was tried."""
        assert candidate.best is not None
        most = self._sizes.most
        patience = 1 if baseline else 2  # Without pairs, one probe in a slow moment must not end the search.
        while size < min(most, patience * candidate.best + 1) and self._fits(candidate.probes[size]):
            predicted_largest = self._prober.predict_largest(candidate) or most
            if predicted_largest <= size:
                break
            size = min(2 * size, predicted_largest)
            self._improves(candidate, size, baseline, least_gain=LEAST_GAIN)
        return size

    def _approach_limit(self, candidate: Candidate, too_large: int, baseline: Baseline | None) -> None:
        """Bisects between the best size and one that breaks a limit, until they are within a quarter."""
        assert candidate.best is not None
        while too_large - candidate.best > max(1, candidate.best // 4):
            middle = (candidate.best + too_large) // 2
            if not self._improves(candidate, middle, baseline):
                too_large = middle

    def _improves(self, candidate: Candidate, size: int, baseline: Baseline | None, least_gain: float = 1) -> bool:
        """Probes a size, and makes it the candidate's best if it fits and gains. Raises OutOfTime."""
        if size not in candidate.probes and not self._has_time_for(candidate, size, baseline):
            raise OutOfTime
        row = self.row_at(candidate, size, baseline)
        rate = baseline.gain_of if baseline else work_rate
        is_better = self._fits(row) and (not candidate.best or rate(row) > least_gain * rate(candidate.row))
        if is_better:
            candidate.best = size
        return is_better

    def _has_time_for(self, candidate: Candidate, size: int, baseline: Baseline | None) -> bool:
        last_size, last_row = list(candidate.probes.items())[-1]
        last_s = recurring_s(last_row) + (last_row.get("export_s") or 0)
        expected_s = last_s * math.sqrt(max(1, size / last_size))
        if not baseline:
            spent_s = sum(row.get("elapsed_s") or 0 for row in candidate.probes.values())
            if spent_s + expected_s >= _SHARE_FOR_BASELINE * self._budget.limit_s:
                return False
        return expected_s < self._budget.for_a_probe_s
