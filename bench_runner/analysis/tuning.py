"""Searches for the setting and the size with the best throughput, and confirms it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from bench_runner.analysis.advice import is_trusted, work_rate
from bench_runner.analysis.search.budget import Budget, OutOfTime, recurring_s
from bench_runner.analysis.search.candidates import Candidate, Cost, Rival, Traits
from bench_runner.analysis.search.fitting import Limits, has_failed, largest_that_fits, memory_needed
from bench_runner.analysis.search.front import Point, front
from bench_runner.analysis.search.prospects import CLEAR_LOSS, why_hopeless
from bench_runner.analysis.settings import ran_on
from bench_runner.config.variants import typed
from bench_runner.status import Status
from bench_runner.store.rows import Row

# Queued jobs have pickled `Limits` under this module's name.
__all__ = ["Limits", "Probe", "Strategy", "Tuner", "Tuning", "largest_that_fits", "memory_needed"]

CLEARLY_SLOWER = "clearly slower"
_WORTH = 1.04  # what a larger size or a tweak must gain
_FOR_OWN_SIZES, _FOR_EAGER = 0.08, 0.15  # of the budget, before the settings that gain more have had their turn
_LEAST_S = {Cost.NONE: 0, Cost.EXPORT: 10, Cost.COMPILE: 45}  # on top of an eager probe
_COMPILE_OVER_EXPORT = 6
_CONTENDERS = 2

# Runs a stored experiment. With a rival it is also verified and compared.
Probe = Callable[[Candidate, int, Rival | None], Row]
Ladder = Sequence[dict[str, Any]]  # tweaks to try in turn, for as long as each is right and gains


@dataclass(frozen=True)
class Strategy:
    finds_largest: bool = True  # False raises a size only while the throughput rises.
    traits: Sequence[Traits] = ()
    budget: Budget = field(default_factory=Budget)
    ladders: Callable[[], Sequence[Ladder]] = tuple
    obstacle: Callable[[Candidate], str | None] = lambda candidate: None  # why it need not be tried
    is_stored: Callable[[Candidate, int, Rival], bool] = lambda candidate, size, rival: False
    before_screening: Callable[[Sequence[Candidate], Rival], None] = lambda candidates, rival: None
    on_lead: Callable[[Candidate], None] = lambda candidate: None


@dataclass(frozen=True)
class Tuning:
    candidates: Sequence[Candidate]
    winner: Row | None  # its confirming run
    note: str
    front: Sequence[Point] = ()
    own: Point | None = None  # the user's own setting, at its best size


class Tuner:
    """The first candidate is the user's own, and wins unless another is confirmed to be faster."""

    def __init__(
        self,
        names: Sequence[str],
        probe: Probe,
        limits: Limits,
        least: int,
        most: int,
        surely_enough: int = 64,
        strategy: Strategy | None = None,
    ) -> None:
        """A model that fails at every size up to `surely_enough` is taken to be broken."""
        self._strategy = strategy = strategy or Strategy()
        traits = strategy.traits or [Traits()] * len(names)
        self._candidates = [Candidate(index, name, traits[index]) for index, name in enumerate(names)]
        self._probe, self._limits, self._least, self._most = probe, limits, least, most
        self._surely_enough, self._budget = min(most, max(surely_enough, 2 * least)), strategy.budget
        self._leader: Candidate | None = None
        self._behind: list[Candidate] = []  # They get no more probes, unless those ahead of them are refuted.
        self._refuted: list[Candidate] = []

    def run(self) -> Tuning:
        anchor = next(filter(self._becomes_anchor, self._candidates), None)
        if anchor is None:
            if any(candidate.smallest for candidate in self._candidates):
                return Tuning(self._candidates, None, "No setting fits, even at the smallest size that works.")
            return Tuning(self._candidates, None, "No setting ran at any size that was tried.")
        others = self._candidates[anchor.index + 1 :]
        self._strategy.before_screening([one for one in others if not self._strategy.obstacle(one)], self._own)
        for candidate in others:
            candidate.skipped = self._why_skipped(candidate)
            if not candidate.skipped:
                self._screen(candidate, self._own.size)
        self._refine(others)
        winner, row, note = self._confirm()
        return self._result(winner, row, note)

    def _becomes_anchor(self, candidate: Candidate) -> bool:
        """The others are measured against the first that runs, even if it breaks a limit."""
        if candidate.index and (reason := self._strategy.obstacle(candidate)):
            candidate.skipped = reason
            return False
        with suppress(OutOfTime):
            self._find_smallest(candidate)
        if candidate.smallest is None:
            return False
        self._search_sizes(candidate, None)
        size = candidate.best or candidate.smallest
        if candidate.probes[size]["status"] != Status.OK:
            return False
        self._own, candidate.gain = Rival(candidate, size), 1.0
        self._note_lead()
        return True

    def _row(self, candidate: Candidate, size: int, rival: Rival | None = None) -> Row:
        if size not in candidate.probes:
            candidate.probes[size] = self._probe(candidate, size, rival)
        return candidate.probes[size]

    def _fits(self, row: Row) -> bool:
        return self._limits.broken_by(row) is None

    def _gain(self, row: Row) -> float:
        return float(row["speedup"] or work_rate(row) / work_rate(self._own.row))

    def _find_smallest(self, candidate: Candidate) -> None:
        """Batch normalisation cannot train on one item, and a convolution needs its kernel's length."""

        def may_be_too_small(size: int) -> bool:
            row = self._row(candidate, size)
            return has_failed(row) and row["status"] != Status.UNSUPPORTED  # which blames the setting

        failing = largest_that_fits(may_be_too_small, self._least, self._least, self._surely_enough)
        size = min(failing + 1, self._surely_enough) if failing else self._least
        if not has_failed(row := candidate.probes[size]):
            candidate.smallest = size
            return
        candidate.dropped = f"{row['status']}: {row['error']}"
        if row["status"] == Status.ERROR:  # which is the model's own, so the other settings would only repeat it
            self._surely_enough = self._least

    def _search_sizes(self, candidate: Candidate, rival: Rival | None) -> None:
        """Above a size that works, any failure is a bound, as at the limit of a kernel's 32-bit indices."""
        assert candidate.smallest is not None
        if self._strategy.finds_largest:
            start = max(
                (size for size, row in candidate.probes.items() if self._fits(row)), default=max(candidate.probes)
            )
            candidate.largest = largest_that_fits(
                lambda size: self._fits(self._row(candidate, size)), start, candidate.smallest, self._most
            )
            fitting = [size for size, row in candidate.probes.items() if self._fits(row)]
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
            candidate.gain = self._gain(candidate.probes[candidate.best])

    def _climb(self, candidate: Candidate, rival: Rival | None) -> None:
        """Doubles or halves the size while that gains, and goes on up to a limit that stops it."""
        assert candidate.smallest is not None
        probes, rate = candidate.probes, self._gain if rival else work_rate

        def gains(size: int, needed: float) -> bool:
            if size not in probes and not self._affords_size(candidate, size, rival):
                raise OutOfTime
            row = self._row(candidate, size, rival)
            is_better = self._fits(row) and (not candidate.best or rate(row) > needed * rate(probes[candidate.best]))
            candidate.best = size if is_better else candidate.best
            return is_better

        size = start = candidate.best or (max(probes) if rival else candidate.smallest)
        while not candidate.best and not gains(size, 1) and size > candidate.smallest:
            size = max(size // 2, candidate.smallest)
        while candidate.best == size < self._most and gains(size := min(2 * size, self._most), _WORTH):
            pass
        if not candidate.best:
            return
        if not self._fits(probes[size]) and (candidate.best != start or start == candidate.smallest):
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

    def _why_skipped(self, candidate: Candidate) -> str | None:
        if reason := self._strategy.obstacle(candidate):
            return reason
        if self._strategy.is_stored(candidate, self._own.size, self._own):
            return None
        if reason := why_hopeless(candidate, self._candidates, ran_on(self._own.row).is_accelerator):
            return reason
        cost, waiting = candidate.traits.cost, self._candidates[candidate.index :]
        alike = [row for one in self._candidates if one.traits.cost == cost for row in one.probes.values()]
        expected_s = max(recurring_s(self._own.row) + _LEAST_S[cost], min(map(recurring_s, alike), default=0))
        if cost == Cost.COMPILE:
            exports_s = [row.get("export_s") or 0 for one in self._candidates for row in one.probes.values()]
            expected_s = max(expected_s, _COMPILE_OVER_EXPORT * max(exports_s))
        holds_up = cost == Cost.NONE and candidate.traits.is_optional and any(one.traits.cost for one in waiting)
        if expected_s > self._budget.for_a_probe_s or (
            holds_up and self._budget.spent_s + 2 * expected_s > _FOR_EAGER * self._budget.limit_s
        ):
            return "the budget has no time for it"
        return None

    def _screen(self, candidate: Candidate, size: int) -> None:
        smallest = self._own.candidate.smallest
        assert smallest is not None
        try:
            row = self._row(candidate, size, self._own)
            is_wrong = row["status"] == Status.MISMATCH and row["verification"] is not None
            if row["status"] != Status.OK and not is_wrong and size != smallest:
                second = self._row(candidate, smallest, self._own)
                row = second if second["status"] == Status.OK else row
        except OutOfTime:
            candidate.dropped = "its probe did not end within the budget"
            return
        if row["status"] != Status.OK:
            candidate.dropped = f"{row['status']}: {row['error']}"
        elif row["verification"] not in (None, "screened") and not is_trusted(row):
            candidate.dropped = f"its check is {row['verification']}: {row['warnings']}"
        else:
            candidate.smallest, candidate.gain = smallest, self._gain(row)
            candidate.best = next((own for own, row in candidate.probes.items() if self._fits(row)), None)
            self._note_lead()

    def _ranked(self) -> list[Candidate]:
        fitting = [one for one in self._candidates if one.best and not one.dropped]
        return sorted(fitting, key=lambda one: -one.gain)

    def _note_lead(self) -> None:
        for leader in self._ranked()[:1]:
            self._budget.reserve_for(leader.row, self._own.row)
            if leader is not self._leader:
                self._leader = leader
                self._strategy.on_lead(leader)

    def _refine(self, screened: Sequence[Candidate]) -> None:
        """The sizes of those that are still in the race, and then the tweaks of the best."""
        bar = CLEAR_LOSS * max((one.gain for one in self._ranked()), default=0)
        survivors = sorted((one for one in screened if one.smallest), key=lambda one: -one.gain)
        # One that ran only at a smaller size has not shown yet what it can do.
        self._behind = [
            one for one in survivors if one.gain < bar and one.probes[self._own.size]["status"] == Status.OK
        ]
        contenders = [one for one in survivors if one not in self._behind]
        ladders = self._strategy.ladders()
        lossy = [ladder for ladder in ladders if "threads" not in ladder[0]]
        if tweaked := self._tweak(lossy):  # These gain more than a size does.
            contenders = [tweaked]
        for candidate in contenders:
            if self._strategy.finds_largest or candidate in contenders[:_CONTENDERS] or not self._ranked():
                self._search_sizes(candidate, self._own)
                self._note_lead()
        self._tweak([ladder for ladder in ladders if ladder not in lossy])

    def _tweak(self, ladders: Sequence[Ladder]) -> Candidate | None:
        """Returns the new leader, if there is one."""
        found = None
        for ladder in ladders if self._ranked() else ():
            base = self._ranked()[0]
            for tweaks in ladder:
                leader = self._ranked()[0]
                assert leader.best is not None
                tried = Candidate(base.index, f"{base.name} {typed(tweaks)}", base.traits, base.tweaks | tweaks)
                self._candidates.append(tried)
                expected_s = recurring_s(leader.row)
                if expected_s > self._budget.for_a_probe_s and not self._strategy.is_stored(
                    tried, leader.best, self._own
                ):
                    tried.skipped = "the budget has no time for it"
                    break
                gain, self._leader = leader.gain, tried  # which is announced only if it holds
                self._screen(tried, leader.best)
                if not tried.dropped and (not tried.best or tried.gain < _WORTH * gain):
                    tried.dropped = f"no faster ({tried.gain:.2f}x)" if tried.best else "it breaks a limit"
                self._leader = leader
                self._note_lead()
                if tried.dropped:
                    break
                found = tried
        return found

    def _confirm(self) -> tuple[Candidate | None, Row | None, str]:
        """The best of many noisy probes is partly luck, so it has to win again in a fresh paired measurement."""
        own, note = self._own.candidate, ""
        faster = list(takewhile(lambda one: one is not own, self._ranked()))
        for candidate in faster:
            assert candidate.best is not None
            is_in_time = [self._budget.can_confirm(one.row, self._own.row) for one in faster[faster.index(candidate) :]]
            if not is_in_time[0] and any(is_in_time):
                note = note or _too_late_for(candidate)
                continue
            try:
                row = self._probe(candidate, candidate.best, replace(self._own, is_final=True))
            except OutOfTime:
                note = note or _too_late_for(candidate)
                break
            if is_trusted(row) and (row["verdict"] == "faster" or not own.best) and self._fits(row):
                return candidate, row, note
            candidate.dropped = f"it was not confirmed ({self._why_unconfirmed(row)})"
            self._refuted.append(candidate)
        if self._refuted:
            note = note or "No other setting was confirmed to be faster."
        if not own.best:
            return None, None, note or "No setting fits, even at the smallest size that works."
        if final := self._confirm_size(own):
            return own, final, note
        return None, None, "No size that had fitted also passed the confirming run."

    def _why_unconfirmed(self, row: Row) -> str:
        if row["status"] != Status.OK:
            return f"{row['status']}: {row['error']}"
        return self._limits.broken_by(row) or (
            f"its speed-up is {row['verdict'] or 'unknown'}"
            if is_trusted(row)
            else f"its check is {row['verification'] or 'off'}"
        )

    def _confirm_size(self, own: Candidate) -> Row | None:
        fitting = [size for size, row in own.probes.items() if self._fits(row)]
        ranked = sorted(fitting, key=lambda size: (size != own.best, -work_rate(own.probes[size])))
        for size, runner_up in zip(ranked, [*ranked[1:], ranked[-1]], strict=True):
            try:
                row = self._probe(own, size, Rival(own, runner_up, is_final=True))
            except OutOfTime:
                return own.probes[size] if is_trusted(own.probes[size]) else None
            if is_trusted(row) and row["verdict"] != "slower" and self._fits(row):
                return row
        return None

    def _result(self, winner: Candidate | None, row: Row | None, note: str) -> Tuning:
        for loser in self._behind:
            if loser is not winner and not loser.dropped:
                loser.dropped = f"{CLEARLY_SLOWER} than the best ({loser.gain:.2f}x)"
        anchor = self._own.candidate
        own = Point(anchor.name, self._own.row, 1.0, self._limits.broken_by(self._own.row))
        always = [own]
        if winner and row and winner is not anchor:
            always.append(Point(winner.name, row, self._gain(row)))
        shown = (self._own.row, winner and winner.row)
        points = [point for point in self._points() if not any(point.row is other for other in shown)]
        return Tuning(self._candidates, row, note, front(points, always), own)

    def _points(self) -> Iterator[Point]:
        """Only probes that were checked, and were not refuted since."""
        for candidate in self._candidates:
            for row in () if candidate in self._refuted else candidate.probes.values():
                if row["verification"] == "screened":
                    yield Point(candidate.name, row, self._gain(row), self._limits.broken_by(row))
                elif row["verification"] == "failed" and row.get("relative_error") is not None:
                    yield Point(candidate.name, row, self._gain(row), "quality")


def _too_late_for(candidate: Candidate) -> str:
    return f"There was no time to confirm {candidate.name}. Exporting {candidate.row['signature']} would prove it."
