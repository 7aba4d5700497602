"""The search's policy: which setting and size to probe next, and which to give up. It measures nothing itself."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.settings import is_untrained, ran_on
from bench_runner.tuning.advice import is_verified
from bench_runner.tuning.batches import try_batches
from bench_runner.tuning.budget import Budget, OutOfTime, recurring_s
from bench_runner.tuning.candidates import BY_LENGTH, OUT_OF_TIME, ROUTES, Baseline, Candidate, Drop, DropCause, Skip
from bench_runner.tuning.confirming import Confirmation, Confirmed
from bench_runner.tuning.front import Point, pareto_front
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.probe import Ladder, Probe, Prober
from bench_runner.tuning.prospects import CLEAR_LOSS, why_hopeless, why_unsuitable
from bench_runner.tuning.result import NOTHING_FITS, NOTHING_RAN, TuneResult
from bench_runner.tuning.routes import best_routing, with_second_program
from bench_runner.tuning.schedule import Schedule
from bench_runner.tuning.sizing import LEAST_GAIN, SizeRange, SizeSearch
from bench_runner.verify.loss import Objection, limits_for, objection_to
from bench_runner.verify.texts import changed_texts

_MUCH_PADDING = 0.1  # the share of a replay's positions from which splitting by length may pay
_CLEAR_GAIN_FROM_SPLITTING = 1.25  # in the user's own setting, from which it is taken to pay in all others
_MOST_CONTENDERS = 2
_INT8_NOT_JUDGED = "Untrained weights do not show what int8 loses, so it cannot be the answer. Give model.checkpoint."
_INT8_NOT_TRIED = "Untrained weights do not show what quality is lost, so int8 was not tried. Give model.checkpoint."


class Search:
    """Finds the candidate and the size with the best throughput.

    The first candidate is the user's own setting, and wins unless another is confirmed to be faster.
    """

    # These are known once a candidate has run.
    _baseline: Baseline
    _schedule: Schedule

    def __init__(
        self,
        candidates: Sequence[Candidate],
        prober: Prober,
        *,
        sizes: SizeRange,
        limits: Limits,
        budget: Budget,
        setting_tweaks: Collection[str] = (),
        larger_batches: Sequence[int] = (),
        note: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`setting_tweaks` are those of `SETTING_TWEAKS` that it may try. `note` is told of each new leader."""
        self._candidates = list(candidates)
        self._prober = prober
        self._sizes = sizes
        self._limits = limits
        self._budget = budget
        self._setting_tweaks = setting_tweaks
        self._larger_batches = larger_batches
        self._note = note
        self._sizer = SizeSearch(prober, sizes, limits, budget)
        self._leader: Candidate | None = None
        self._settled: list[Candidate] = []  # those that have had their chance to be confirmed
        self._behind: list[Candidate] = []  # They get no more probes, unless those ahead of them are refuted.
        self._doubts_splitting = False  # whether the leader has to show for itself if `by_length` pays

    def run(self) -> TuneResult:
        if not self._find_baseline():
            if any(candidate.smallest for candidate in self._candidates):
                return TuneResult(candidates=self._candidates, note=NOTHING_FITS)
            return TuneResult(candidates=self._candidates, note=NOTHING_RAN)
        challengers = self._challengers()
        self._try_splitting(challengers)
        self._screen_in_turn(list(filter(self._schedule.is_promising, challengers)), shares_time=True)
        self._try_routes()
        self._screen_in_turn(self._schedule.in_order(list(filter(_is_open, challengers))))
        self._try_routes()
        self._refine([candidate for candidate in self._challengers() if not candidate.dropped])
        confirmation = Confirmation(self._prober, self._baseline, self._limits, self._budget)
        ranked = self._ranked()
        confirmed = confirmation.run(ranked)
        if not confirmed:
            return self._result(None, confirmation)
        self._budget.note_answer()
        confirmed = confirmation.improve_on(confirmed, ranked[ranked.index(confirmed.candidate) + 1 :])
        batches = try_batches(
            confirmed.candidate, self._larger_batches, self._baseline, self._prober, self._limits, self._budget
        )
        confirmed = confirmation.improve_on(confirmed, self._screen_with_time_left())
        return replace(self._result(confirmed, confirmation), batches=batches)

    def screening_probes(self) -> list[Probe]:
        """Runs only the probes that all others depend on, and returns those that other jobs can share out next."""
        if not self._find_baseline():
            return []
        challengers = self._challengers()
        self._try_splitting(challengers)
        suitable = [candidate for candidate in challengers if not self._why_unsuitable(candidate)]
        return [Probe(candidate, self._baseline.size, self._baseline) for candidate in suitable]

    def _find_baseline(self) -> bool:
        """Makes the first candidate that runs the baseline, even if it breaks a limit. Returns whether any runs."""
        for candidate in self._candidates:
            self._sizer.find_smallest(candidate)
            if candidate.smallest is None:
                continue
            self._sizer.find_best(candidate, None)
            size = candidate.best or candidate.smallest
            if candidate.probes[size]["status"] == Status.OK:
                self._baseline = Baseline(candidate, size)
                self._schedule = Schedule(self._candidates, self._baseline, self._budget)
                candidate.gain = 1.0
                self._update_leader()
                return True
        return False

    def _challengers(self) -> list[Candidate]:
        return self._schedule.in_order(self._candidates[self._baseline.candidate.index + 1 :])

    def _why_unsuitable(self, candidate: Candidate) -> Skip | None:
        return why_unsuitable(candidate, self._candidates[0].traits.computes_in, self._baseline)

    def _why_skipped(self, candidate: Candidate, waiting: Sequence[Candidate]) -> Skip | None:
        baseline = self._baseline
        unsuitable = self._why_unsuitable(candidate)
        if unsuitable:
            return unsuitable
        if self._prober.is_stored(Probe(candidate, baseline.size, baseline)):
            return None
        hopeless = why_hopeless(candidate, self._candidates, ran_on(baseline.row).is_accelerator)
        if hopeless:
            return hopeless
        if self._schedule.has_time_for(candidate, waiting):
            return None
        return Skip.NO_TIME

    def _screen_in_turn(self, candidates: Sequence[Candidate], shares_time: bool = False) -> None:
        """Screens those that are worth it. With `shares_time`, each leaves time for the ones after it."""
        for position, candidate in enumerate(candidates):
            waiting = []
            if shares_time:
                waiting = [other for other in candidates[position + 1 :] if not self._why_unsuitable(other)]
            skip = self._why_skipped(candidate, waiting)
            if skip and candidate.dropped:  # It was cut off before, which says more.
                continue
            candidate.skipped = skip
            if not skip:
                candidate.dropped = None
                with self._budget.allowing(self._schedule.allowance_s(candidate, waiting)):
                    self._screen(candidate, self._baseline.size)
                self._update_leader()

    def _screen_with_time_left(self) -> list[Candidate]:
        """Once there is an answer, goes back to those that lacked time. Returns any that fit, the fastest first."""
        self._settled = self._ranked()
        waiting = self._schedule.in_order([candidate for candidate in self._candidates if candidate.lacked_time])
        self._screen_in_turn(list(filter(self._schedule.is_promising, waiting)), shares_time=True)
        self._screen_in_turn(list(filter(_is_open, waiting)))
        return [candidate for candidate in self._ranked() if candidate not in self._settled]

    def _try_splitting(self, challengers: Sequence[Candidate]) -> None:
        """Tries `by_length` in the user's own setting. If it is right and gains, the default settings all get it."""
        baseline = self._baseline
        if BY_LENGTH not in self._setting_tweaks or (baseline.row.get("padding_share") or 0) < _MUCH_PADDING:
            return
        split = baseline.candidate.tweaked({BY_LENGTH: True})
        self._candidates.append(split)
        self._screen_in_turn([split])
        self._doubts_splitting = not split.dropped
        if split.gain < LEAST_GAIN:
            return
        suitable = [candidate for candidate in challengers if not self._why_unsuitable(candidate)]
        for candidate in suitable:
            if candidate.traits.is_optional:
                candidate.tweaks = dict(split.tweaks)
        if split.gain >= _CLEAR_GAIN_FROM_SPLITTING and all(other.tweaks for other in suitable):
            self._doubts_splitting = False

    def _try_routes(self) -> None:
        """Settles whether the leader splits by length, and tries the routes that the probes so far speak for."""
        if not self._ranked():
            return
        if self._doubts_splitting:
            leader = self._ranked()[0]
            self._beats_leader(leader.tweaked({BY_LENGTH: None if BY_LENGTH in leader.tweaks else True}))
        if ROUTES not in self._setting_tweaks:
            return
        routed = best_routing(self._ranked(), self._baseline)
        if not routed and ran_on(self._baseline.row).is_accelerator:
            routed = with_second_program(self._ranked()[0], self._baseline)
        if routed:
            self._beats_leader(routed)

    def _screen(self, candidate: Candidate, size: int) -> None:
        """Probes a candidate against the baseline, and either notes its gain or drops it."""
        smallest = self._baseline.candidate.smallest
        assert smallest is not None
        allowed_s = self._budget.for_a_probe_s
        try:
            row = self._sizer.row_at(candidate, size, self._baseline)
            is_wrong = row["status"] == Status.MISMATCH and row["verification"] is not None
            if row["status"] != Status.OK and not is_wrong and size != smallest:
                at_smallest = self._sizer.row_at(candidate, smallest, self._baseline)
                if at_smallest["status"] == Status.OK:
                    row = at_smallest
        except OutOfTime:
            candidate.dropped = OUT_OF_TIME
            candidate.cut_off_after_s = allowed_s
            return
        if row["status"] != Status.OK:
            candidate.dropped = Drop.for_failure(row)
        elif row["verification"] not in (None, "screened") and not is_verified(row):
            candidate.dropped = Drop(DropCause.UNVERIFIED, f"its check is {row['verification']}: {row['warnings']}")
        elif row["verification"] and (objection := objection_to(row)):
            candidate.dropped = Drop(DropCause.LOSES_QUALITY, objection.reason)
        else:
            candidate.smallest = smallest
            candidate.gain = self._baseline.gain_of(row)
            candidate.best = next(iter(self._sizer.fitting_sizes(candidate)), None)

    def _ranked(self) -> list[Candidate]:
        """Returns the candidates that fit and are still in the race, the fastest first."""
        return _fastest_first([candidate for candidate in self._candidates if candidate.best and not candidate.dropped])

    def _update_leader(self) -> None:
        """Sets aside the time to confirm the leader, and announces it if it is new."""
        ranked = self._ranked()
        if not ranked:
            return
        leader = ranked[0]
        assert leader.best is not None
        if leader not in self._settled:
            self._budget.reserve_for(leader.row, self._baseline.row)
        if leader is not self._leader:
            self._leader = leader
            self._note(f"Best so far: {leader.name}{self._sizes.at(leader.best)}, {leader.gain:.2f}x.")

    def _refine(self, screened: Sequence[Candidate]) -> None:
        """Searches the sizes of the candidates that are still in the race, and the tweaks of the best."""
        least_gain = CLEAR_LOSS * max((candidate.gain for candidate in self._ranked()), default=0)
        contenders = []
        for candidate in _fastest_first([candidate for candidate in screened if candidate.smallest]):
            # A candidate that ran only at a smaller size has not shown yet what it can do.
            if candidate.gain < least_gain and candidate.probes[self._baseline.size]["status"] == Status.OK:
                self._behind.append(candidate)
            else:
                contenders.append(candidate)

        ladders = self._prober.ladders()
        # These gain more than a size does, so they go first. The best number of threads depends on the size.
        tweaked = self._climb([ladder for ladder in ladders if "threads" not in ladder[0]])
        if tweaked:
            contenders = [tweaked]
        for rank, candidate in enumerate(contenders):
            if self._sizes.finds_largest or rank < _MOST_CONTENDERS or not self._ranked():
                self._sizer.find_best(candidate, self._baseline)
                self._update_leader()
        self._climb([ladder for ladder in ladders if "threads" in ladder[0]])

    def _climb(self, ladders: Sequence[Ladder]) -> Candidate | None:
        """Tries each ladder's tweaks on the leader while they gain. Returns the new leader, if there is one."""
        if not self._ranked():
            return None
        new_leader = None
        for ladder in ladders:
            base = self._ranked()[0]
            for tweaks in ladder:
                tweaked = base.tweaked(tweaks)
                if not self._beats_leader(tweaked):
                    break
                new_leader = tweaked
        return new_leader

    def _beats_leader(self, tweaked: Candidate) -> bool:
        """Adds a tweaked candidate to the search, and screens it at the leader's size."""
        leader = self._ranked()[0]
        assert leader.best is not None
        if any((other.index, other.tweaks) == (tweaked.index, tweaked.tweaks) for other in self._candidates):
            return False
        self._candidates.append(tweaked)
        is_too_slow = recurring_s(leader.row) > self._budget.for_a_probe_s
        if is_too_slow and not self._prober.is_stored(Probe(tweaked, leader.best, self._baseline)):
            tweaked.skipped = Skip.NO_TIME
            return False
        self._screen(tweaked, leader.best)
        if not tweaked.dropped:
            if not tweaked.best:
                tweaked.dropped = Drop(DropCause.BREAKS_LIMIT, "it breaks a limit")
            elif tweaked.gain < LEAST_GAIN * leader.gain:
                tweaked.dropped = Drop(DropCause.NO_FASTER, f"no faster ({tweaked.gain:.2f}x)")
        self._update_leader()
        return not tweaked.dropped

    def _result(self, confirmed: Confirmed | None, confirmation: Confirmation) -> TuneResult:
        winner, winning_row = confirmed or (None, None)
        for loser in self._behind:
            if loser is not winner and not loser.dropped:
                loser.dropped = Drop(DropCause.CLEARLY_SLOWER, f"clearly slower than the best ({loser.gain:.2f}x)")

        baseline = self._baseline
        baseline_point = Point(baseline.candidate.name, baseline.row, 1.0, self._limits.broken_by(baseline.row))
        always_shown = [baseline_point]
        winners_probe = None
        if confirmed and confirmed.candidate is not baseline.candidate:
            always_shown.append(Point(confirmed.candidate.name, confirmed.row, baseline.gain_of(confirmed.row)))
            winners_probe = confirmed.candidate.row
        # The winner's probe stands against the other probes, and is then shown as its confirming run.
        probes = [point for point in self._checked_points(confirmation.refuted) if point.row is not baseline.row]
        front = [point for point in pareto_front(probes, always_shown) if point.row is not winners_probe]

        hints = []
        if baseline.candidate.traits.computes_in == "int8" and is_untrained(baseline.row):
            hints.append(_INT8_NOT_JUDGED)
        elif any(candidate.skipped is Skip.UNTRAINED for candidate in self._candidates):
            hints.append(_INT8_NOT_TRIED)
        return TuneResult(
            candidates=self._candidates,
            winner=winning_row,
            note=confirmation.note,
            front=front,
            baseline=baseline_point,
            hints=hints,
        )

    def _checked_points(self, refuted: Sequence[Candidate]) -> Iterator[Point]:
        """Yields a point for each probe that was checked, unless its candidate was refuted since."""
        for candidate in self._candidates:
            if candidate in refuted:
                continue
            for row in candidate.probes.values():
                if row["verification"] == "screened":
                    objection = objection_to(row)
                    beyond = "quality" if objection else self._limits.broken_by(row)
                    yield Point(candidate.name, row, self._baseline.gain_of(row), beyond, objection)
                elif row["verification"] == "failed" and row.get("relative_error") is not None:
                    # The same computation in fp32 has no quality to trade, so it is simply wrong.
                    traits = candidate.traits
                    may_lose = traits.precision != "fp32" or candidate.variant_tweaks or traits.variant
                    objection = Objection(_what_it_misses(row), limits_for(row)) if may_lose else None
                    yield Point(candidate.name, row, self._baseline.gain_of(row), "quality", objection)


def _what_it_misses(row: Row) -> str:
    if row.get("text_agreement") in (None, 1):
        return "it misses a limit"
    return changed_texts(row)


def _is_open(candidate: Candidate) -> bool:
    """Whether a candidate still waits for its first probe."""
    return candidate.lacked_time or not (candidate.probes or candidate.skipped)


def _fastest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.gain)
