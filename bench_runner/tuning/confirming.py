"""Confirms a search's leader. The best of many noisy probes is partly luck, so it has to win again in fresh pairs."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.tuning.advice import is_trusted, is_verified, work_rate
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.candidates import Baseline, Candidate, Drop, DropCause
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.probe import Probe, Prober
from bench_runner.tuning.result import NOTHING_FITS
from bench_runner.tuning.sizing import LEAST_GAIN
from bench_runner.verify.loss import objection_to

_NONE_FASTER = "No other setting was confirmed to be faster."


class Confirmed(NamedTuple):
    candidate: Candidate
    row: Row  # the run that confirmed it


class Confirmation:
    """Tries the candidates that beat the baseline, the fastest first, and in the end the baseline itself."""

    def __init__(self, prober: Prober, baseline: Baseline, limits: Limits, budget: Budget) -> None:
        self._prober = prober
        self._baseline = baseline
        self._limits = limits
        self._budget = budget
        self.refuted: list[Candidate] = []
        self.note = ""  # why there is no answer, or why it is not the leader

    def run(self, ranked: Sequence[Candidate]) -> Confirmed | None:
        """Returns the answer, if there is one. `ranked` are the candidates that fit, the fastest first."""
        baseline = self._baseline.candidate
        confirmed = self._confirm_any(list(takewhile(lambda candidate: candidate is not baseline, ranked)))
        if confirmed:
            return confirmed
        if self.refuted:
            self.note = self.note or _NONE_FASTER
        if not baseline.best:
            self.note = self.note or NOTHING_FITS
            return None
        row = self._confirm_baseline_size()
        if not row:
            self.note = "No size that had fitted also passed the confirming run."
            return None
        return Confirmed(baseline, row)

    def improve_on(self, answer: Confirmed, rivals: Sequence[Candidate]) -> Confirmed:
        """Returns the answer, or a rival whose probe beats its confirming run and whose own confirming run does too."""
        gain = 1.0
        if answer.candidate is not self._baseline.candidate:
            gain = self._baseline.gain_of(answer.row)
        faster = [candidate for candidate in rivals if candidate.gain > LEAST_GAIN * gain]
        affordable = [candidate for candidate in faster if self._has_time_for(candidate)]
        if faster and faster[0] not in affordable:
            self._note_no_time_for(faster[0])
        confirmed = self._confirm_any(affordable)
        if not confirmed:
            return answer
        if self._baseline.gain_of(confirmed.row) <= gain:
            self._drop_as_slower(confirmed)
            return answer
        if answer.candidate is not self._baseline.candidate:
            self._drop_as_slower(answer)
        if self.note == _NONE_FASTER:
            self.note = ""
        return confirmed

    def _drop_as_slower(self, loser: Confirmed) -> None:
        gain = self._baseline.gain_of(loser.row)
        loser.candidate.dropped = Drop(DropCause.NO_FASTER, f"no faster in its confirming run ({gain:.2f}x)")

    def _confirm_any(self, faster: Sequence[Candidate]) -> Confirmed | None:
        for rank, candidate in enumerate(faster):
            assert candidate.best is not None
            if not self._has_time_for(candidate) and any(map(self._has_time_for, faster[rank + 1 :])):
                self._note_no_time_for(candidate)
                continue
            try:
                row = self._prober.run(Probe(candidate, candidate.best, self._baseline, confirms=True))
            except OutOfTime:
                self._note_no_time_for(candidate)
                return None
            reason = self._why_unconfirmed(row) or self._prober.score_drop(row, self._baseline.row)
            if not reason:
                return Confirmed(candidate, row)
            candidate.dropped = Drop(DropCause.NOT_CONFIRMED, f"it was not confirmed ({reason})")
            self.refuted.append(candidate)
        return None

    def _has_time_for(self, candidate: Candidate) -> bool:
        return self._budget.can_confirm(candidate.row, self._baseline.row)

    def _note_no_time_for(self, candidate: Candidate) -> None:
        if self.note in ("", _NONE_FASTER):
            signature = candidate.row["signature"]
            self.note = f"There was no time to confirm {candidate.name}. Exporting {signature} would prove it."

    def _why_unconfirmed(self, row: Row) -> str | None:
        """Returns what speaks against a confirming run. If the baseline breaks a limit, the run need not be faster."""
        is_fast_enough = row["verdict"] == "faster" or not self._baseline.candidate.best
        broken_limit = self._limits.broken_by(row)
        if is_trusted(row) and is_fast_enough and not broken_limit:
            return None
        if row["status"] != Status.OK:
            return f"{row['status']}: {row['error']}"
        if is_verified(row) and row["verification"] and (objection := objection_to(row)):
            remedy = objection.remedy or f"{objection.as_flags()} would take it"
            return f"{objection.reason}. {remedy}".rstrip(".")
        if broken_limit:
            return broken_limit
        if is_trusted(row):
            return f"its speed-up is {row['verdict'] or 'unknown'}"
        return f"its check is {row['verification'] or 'off'}"

    def _confirm_baseline_size(self) -> Row | None:
        """Pairs each fitting size of the baseline with the next best, and returns the first run that holds up."""
        candidate = self._baseline.candidate
        probes = candidate.probes
        fitting = [size for size, row in probes.items() if not self._limits.broken_by(row)]
        ranked = sorted(fitting, key=lambda size: (size != candidate.best, -work_rate(probes[size])))
        runners_up = [*ranked[1:], ranked[-1]]
        for size, runner_up in zip(ranked, runners_up, strict=True):
            try:
                row = self._prober.run(Probe(candidate, size, Baseline(candidate, runner_up), confirms=True))
            except OutOfTime:
                if is_trusted(probes[size]):
                    return probes[size]
                return None
            if is_trusted(row) and row["verdict"] != "slower" and not self._limits.broken_by(row):
                return row
        return None
