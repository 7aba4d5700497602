"""Searches for the setting and the size with the best throughput, and confirms it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench_runner.config.variants import typed
from bench_runner.core.row import Row
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.memory.need import memory_needed
from bench_runner.status import Status
from bench_runner.store.settings import ran_on
from bench_runner.tuning.advice import is_verified
from bench_runner.tuning.budget import Budget, OutOfTime, recurring_s
from bench_runner.tuning.candidates import Candidate, Cost, Guess, Probe, Rival, Traits
from bench_runner.tuning.confirming import Confirmation
from bench_runner.tuning.front import Point, front
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.prospects import CLEAR_LOSS, why_hopeless
from bench_runner.tuning.sizing import WORTH, SizeSearch
from bench_runner.verify.loss import Objection, limits_for, objection_to

# Queued jobs have pickled `Limits` under this module's name.
__all__ = ["Limits", "Probe", "Strategy", "Tuner", "Tuning", "largest_that_fits", "memory_needed"]

CLEARLY_SLOWER = "clearly slower"
_FOR_EAGER = 0.15  # of the budget, before the settings that gain more have had their turn
_LEAST_S = {Cost.NONE: 0, Cost.EXPORT: 10, Cost.COMPILE: 45}  # on top of an eager probe
_COMPILE_OVER_EXPORT = 6
_CONTENDERS = 2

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
    guess: Guess = lambda candidate: None
    drop_of: Callable[[Row, Row], str | None] = lambda row, own: None  # in a score on labelled data, if too large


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
        self._strategy = strategy = strategy or Strategy()
        traits = strategy.traits or [Traits()] * len(names)
        self._candidates = [Candidate(index, name, traits[index]) for index, name in enumerate(names)]
        self._probe, self._limits, self._budget = probe, limits, strategy.budget
        sizes = range(least, most + 1)
        self._sizer = SizeSearch(
            probe, limits, self._budget, sizes, surely_enough, strategy.finds_largest, strategy.guess
        )
        self._leader: Candidate | None = None
        self._behind: list[Candidate] = []  # They get no more probes, unless those ahead of them are refuted.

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
                self._note_lead()
        self._refine(others)
        confirmation = Confirmation(self._probe, self._limits, self._budget, self._own, self._strategy.drop_of)
        return self._result(*confirmation.run(self._ranked()), confirmation.refuted)

    def _becomes_anchor(self, candidate: Candidate) -> bool:
        """The others are measured against the first that runs, even if it breaks a limit."""
        self._sizer.find_smallest(candidate)
        if candidate.smallest is None:
            return False
        self._sizer.find_best(candidate, None)
        size = candidate.best or candidate.smallest
        if candidate.probes[size]["status"] != Status.OK:
            return False
        self._own, candidate.gain = Rival(candidate, size), 1.0
        self._note_lead()
        return True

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
            row = self._sizer.row(candidate, size, self._own)
            is_wrong = row["status"] == Status.MISMATCH and row["verification"] is not None
            if row["status"] != Status.OK and not is_wrong and size != smallest:
                second = self._sizer.row(candidate, smallest, self._own)
                row = second if second["status"] == Status.OK else row
        except OutOfTime:
            candidate.dropped = "its probe did not end within the budget"
            return
        if row["status"] != Status.OK:
            candidate.dropped = f"{row['status']}: {row['error']}"
        elif row["verification"] not in (None, "screened") and not is_verified(row):
            candidate.dropped = f"its check is {row['verification']}: {row['warnings']}"
        elif row["verification"] and (objection := objection_to(row)):
            candidate.dropped = objection.reason
        else:
            candidate.smallest, candidate.gain = smallest, self._own.gain_of(row)
            candidate.best = next((own for own, row in candidate.probes.items() if self._sizer.fits(row)), None)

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
                self._sizer.find_best(candidate, self._own)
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
                self._screen(tried, leader.best)
                if not tried.dropped and (not tried.best or tried.gain < WORTH * leader.gain):
                    tried.dropped = f"no faster ({tried.gain:.2f}x)" if tried.best else "it breaks a limit"
                self._note_lead()
                if tried.dropped:
                    break
                found = tried
        return found

    def _result(self, winner: Candidate | None, row: Row | None, note: str, refuted: Sequence[Candidate]) -> Tuning:
        for loser in self._behind:
            if loser is not winner and not loser.dropped:
                loser.dropped = f"{CLEARLY_SLOWER} than the best ({loser.gain:.2f}x)"
        anchor = self._own.candidate
        own = Point(anchor.name, self._own.row, 1.0, self._limits.broken_by(self._own.row))
        always = [own]
        if winner and row and winner is not anchor:
            always.append(Point(winner.name, row, self._own.gain_of(row)))
        # The winner's probe stands against the other probes, and is then shown as its confirming run.
        probes = [point for point in self._points(refuted) if point.row is not own.row]
        probe = winner and winner is not anchor and winner.row
        points = [point for point in front(probes, always) if point.row is not probe]
        return Tuning(self._candidates, row, note, points, own)

    def _points(self, refuted: Sequence[Candidate]) -> Iterator[Point]:
        """Only probes that were checked, and were not refuted since."""
        for candidate in self._candidates:
            for row in () if candidate in refuted else candidate.probes.values():
                gain = self._own.gain_of(row) if row["verification"] else 0.0
                if row["verification"] == "screened" and (objection := objection_to(row)):
                    yield Point(candidate.name, row, gain, "quality", objection)
                elif row["verification"] == "screened":
                    yield Point(candidate.name, row, gain, self._limits.broken_by(row))
                elif row["verification"] == "failed" and row.get("relative_error") is not None:
                    is_wrong = candidate.traits.precision == "fp32" and not (
                        candidate.tweaks or candidate.traits.variant
                    )
                    objection = None if is_wrong else Objection("it misses a limit", limits_for(row))
                    yield Point(candidate.name, row, gain, "quality", objection)
