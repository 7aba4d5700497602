"""The best of many noisy probes is partly luck, so it has to win again in a fresh paired measurement."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.tuning.advice import is_trusted, is_verified, work_rate
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.candidates import Candidate, Probe, Rival
from bench_runner.tuning.limits import Limits
from bench_runner.verify.loss import objection_to


class Confirmation:
    def __init__(
        self, probe: Probe, limits: Limits, budget: Budget, own: Rival, drop_of: Callable[[Row, Row], str | None]
    ) -> None:
        self._drop_of = drop_of
        self._probe, self._limits, self._budget, self._own = probe, limits, budget, own
        self.refuted: list[Candidate] = []

    def run(self, ranked: Sequence[Candidate]) -> tuple[Candidate | None, Row | None, str]:
        """The winner, its confirming run, and a note. `ranked` are the candidates that fit, the fastest first."""
        own, note = self._own.candidate, ""
        faster = list(takewhile(lambda one: one is not own, ranked))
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
            if is_trusted(row) and (row["verdict"] == "faster" or not own.best) and not self._limits.broken_by(row):
                if not (cause := self._drop_of(row, self._own.row)):
                    return candidate, row, note
            else:
                cause = self._why_unconfirmed(row)
            candidate.dropped = f"it was not confirmed ({cause})"
            self.refuted.append(candidate)
        if self.refuted:
            note = note or "No other setting was confirmed to be faster."
        if not own.best:
            return None, None, note or "No setting fits, even at the smallest size that works."
        if final := self._confirm_size(own):
            return own, final, note
        return None, None, "No size that had fitted also passed the confirming run."

    def _why_unconfirmed(self, row: Row) -> str:
        if row["status"] != Status.OK:
            return f"{row['status']}: {row['error']}"
        if is_verified(row) and row["verification"] and (objection := objection_to(row)):
            return f"{objection.reason}. {objection.remedy or f'{objection.as_flags()} would take it'}".rstrip(".")
        return self._limits.broken_by(row) or (
            f"its speed-up is {row['verdict'] or 'unknown'}"
            if is_trusted(row)
            else f"its check is {row['verification'] or 'off'}"
        )

    def _confirm_size(self, own: Candidate) -> Row | None:
        fitting = [size for size, row in own.probes.items() if not self._limits.broken_by(row)]
        ranked = sorted(fitting, key=lambda size: (size != own.best, -work_rate(own.probes[size])))
        for size, runner_up in zip(ranked, [*ranked[1:], ranked[-1]], strict=True):
            try:
                row = self._probe(own, size, Rival(own, runner_up, is_final=True))
            except OutOfTime:
                return own.probes[size] if is_trusted(own.probes[size]) else None
            if is_trusted(row) and row["verdict"] != "slower" and not self._limits.broken_by(row):
                return row
        return None


def _too_late_for(candidate: Candidate) -> str:
    return f"There was no time to confirm {candidate.name}. Exporting {candidate.row['signature']} would prove it."
