"""Searches the sizes of one candidate."""

import math
from contextlib import suppress
from functools import partial

from bench_runner.core.row import Row
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.status import Status
from bench_runner.tuning.advice import work_rate
from bench_runner.tuning.budget import Budget, OutOfTime, recurring_s
from bench_runner.tuning.candidates import Candidate, Guess, Probe, Rival
from bench_runner.tuning.limits import Limits, has_failed

WORTH = 1.04  # what a larger size or a tweak must gain
_FOR_OWN_SIZES = 0.08  # of the budget


class SizeSearch:
    def __init__(
        self,
        probe: Probe,
        limits: Limits,
        budget: Budget,
        sizes: range,
        surely_enough: int,
        finds_largest: bool,
        guess: Guess,
    ) -> None:
        """A model that fails at every size up to `surely_enough` is taken to be broken."""
        self._probe, self._limits, self._budget, self._finds_largest = probe, limits, budget, finds_largest
        self._least, self._most, self._guess = sizes[0], sizes[-1], guess
        self._surely_enough = min(self._most, max(surely_enough, 2 * self._least))

    def row(self, candidate: Candidate, size: int, rival: Rival | None = None) -> Row:
        if size not in candidate.probes:
            candidate.probes[size] = self._probe(candidate, size, rival)
        return candidate.probes[size]

    def fits(self, row: Row) -> bool:
        return self._limits.broken_by(row) is None

    def find_smallest(self, candidate: Candidate) -> None:
        """Batch normalisation cannot train on one item, and a convolution needs its kernel's length."""

        def may_be_too_small(size: int) -> bool:
            row = self.row(candidate, size)
            return has_failed(row) and row["status"] != Status.UNSUPPORTED  # which blames the setting

        failing = largest_that_fits(may_be_too_small, self._least, self._least, self._surely_enough)
        size = min(failing + 1, self._surely_enough) if failing else self._least
        if not has_failed(row := candidate.probes[size]):
            candidate.smallest = size
            return
        candidate.dropped = f"{row['status']}: {row['error']}"
        if row["status"] == Status.ERROR:  # which is the model's own, so the other settings would only repeat it
            self._surely_enough = self._least

    def find_best(self, candidate: Candidate, rival: Rival | None) -> None:
        """Above a size that works, any failure is a bound, as at the limit of a kernel's 32-bit indices."""
        assert candidate.smallest is not None
        if self._finds_largest:
            start = max(
                (size for size, row in candidate.probes.items() if self.fits(row)), default=max(candidate.probes)
            )
            candidate.largest = largest_that_fits(
                lambda size: self.fits(self.row(candidate, size)),
                start,
                candidate.smallest,
                self._most,
                partial(self._guess, candidate),
            )
            fitting = [size for size, row in candidate.probes.items() if self.fits(row)]
            candidate.best = max(fitting, key=lambda size: work_rate(candidate.probes[size]), default=None)
        else:
            with suppress(OutOfTime):
                self._climb(candidate, rival)
        if candidate.best is None:
            cause = self._limits.broken_by(
                candidate.probes.get(candidate.smallest) or candidate.probes[min(candidate.probes)]
            )
            candidate.dropped = f"the smallest size does not fit ({cause})"
        elif rival:
            candidate.gain = rival.gain_of(candidate.row)

    def _climb(self, candidate: Candidate, rival: Rival | None) -> None:
        """Doubles or halves the size while that gains, and goes on up to a limit that stops it."""
        assert candidate.smallest is not None
        probes, rate = candidate.probes, rival.gain_of if rival else work_rate

        def gains(size: int, needed: float) -> bool:
            if size not in probes and not self._affords_size(candidate, size, rival):
                raise OutOfTime
            row = self.row(candidate, size, rival)
            is_better = self.fits(row) and (not candidate.best or rate(row) > needed * rate(probes[candidate.best]))
            candidate.best = size if is_better else candidate.best
            return is_better

        size = start = candidate.best or (max(probes) if rival else candidate.smallest)
        while not candidate.best and not gains(size, 1) and size > candidate.smallest:
            size = max(size // 2, candidate.smallest)
        patience = 1 if rival else 2  # Without a rival, one probe in a slow moment must not end the search.
        while candidate.best and size < min(self._most, patience * candidate.best + 1) and self.fits(probes[size]):
            if (predicted := self._guess(candidate) or self._most) <= size:
                break
            gains(size := min(2 * size, predicted), WORTH)
        if not candidate.best:
            return
        if not self.fits(probes[size]) and (candidate.best != start or start == candidate.smallest):
            bound = size
            while bound - candidate.best > max(1, candidate.best // 4):
                middle = (candidate.best + bound) // 2
                if not gains(middle, 1):
                    bound = middle
        size = start
        while candidate.best == size > candidate.smallest and gains(size := max(size // 2, candidate.smallest), 1):
            pass

    def _affords_size(self, candidate: Candidate, size: int, rival: Rival | None) -> bool:
        last, row = list(candidate.probes.items())[-1]
        spent_s = sum(row.get("elapsed_s") or 0 for row in candidate.probes.values())
        expected_s = (recurring_s(row) + (row.get("export_s") or 0)) * math.sqrt(max(1, size / last))
        is_in_share = rival or spent_s + expected_s < _FOR_OWN_SIZES * self._budget.limit_s
        return bool(is_in_share) and expected_s < self._budget.for_a_probe_s
