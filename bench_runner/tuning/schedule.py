"""The order in which candidates get their first probe, and how the budget is shared among them."""

from collections.abc import Sequence
from enum import IntEnum

from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.tuning.budget import Budget, recurring_s
from bench_runner.tuning.candidates import Baseline, Candidate, Cost
from bench_runner.tuning.prospects import is_convolutional

_SHARE_FOR_EAGER = 0.15  # of the budget, before the settings that gain more have had their turn
_LEAST_SET_UP_S = {Cost.NONE: 0, Cost.EXPORT: 10, Cost.COMPILE: 45}  # on top of an eager probe, until one is measured
_COMPILE_OVER_EXPORT = 6  # how many times as long compiling a model takes as exporting it
_LEAST_ALLOWANCE = 2  # times a probe's expected time, however many others wait
_MORE_AFTER_CUT_OFF = 1.5  # times what it had, for a probe to be worth another try


class Turn(IntEnum):
    """Groups of candidates, by what they are expected to gain for their cost."""

    EAGER = 0
    RUNTIME_IN_FP32 = 1
    RUNTIME_IN_FEWER_BITS = 2
    OTHER_INT8 = 3
    COMPILER = 4


class Schedule:
    """Decides when a candidate is probed, and for how long, from what the probes so far have taken."""

    def __init__(self, candidates: Sequence[Candidate], baseline: Baseline, budget: Budget) -> None:
        """`candidates` is the search's own list, which grows."""
        self._candidates = candidates
        self._baseline = baseline
        self._budget = budget

    def in_order(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=self._turn_of)

    def is_promising(self, candidate: Candidate) -> bool:
        """Whether it is among those that share the budget first."""
        return self._turn_of(candidate) <= Turn.RUNTIME_IN_FEWER_BITS

    def has_time_for(self, candidate: Candidate, waiting: Sequence[Candidate]) -> bool:
        expected_s = self._expected_s(candidate)
        if expected_s > self._budget.for_a_probe_s:
            return False
        is_optional_eager = candidate.traits.cost == Cost.NONE and candidate.traits.is_optional
        if is_optional_eager and any(other.traits.cost != Cost.NONE for other in waiting):
            return self._budget.spent_s + 2 * expected_s <= _SHARE_FOR_EAGER * self._budget.limit_s
        return True

    def allowance_s(self, candidate: Candidate, waiting: Sequence[Candidate]) -> float:
        """Returns the time for a probe that leaves the waiting ones theirs.

        The first export is not held back, since the others would each have to start it again.
        """
        available_s = self._budget.for_probes_s
        if candidate.traits.cost != Cost.NONE and not self._measured_rows(candidate.traits.cost):
            return available_s
        held_back_s = sum(self._expected_s(other) for other in waiting)
        return max(available_s - held_back_s, _LEAST_ALLOWANCE * self._expected_s(candidate))

    def _turn_of(self, candidate: Candidate) -> Turn:
        traits = candidate.traits
        if traits.cost == Cost.NONE:
            return Turn.EAGER
        if traits.cost == Cost.COMPILE or traits.optimize == "jit":
            return Turn.COMPILER
        if traits.computes_in == "fp32":
            return Turn.RUNTIME_IN_FP32
        if traits.computes_in == "int8" and self._has_better_int8(candidate):
            return Turn.OTHER_INT8
        return Turn.RUNTIME_IN_FEWER_BITS

    def _has_better_int8(self, candidate: Candidate) -> bool:
        """Whether the runtime has another kind of int8 that suits the model. Dynamic int8 is for matrix products."""
        suited = "int8" if is_convolutional(self._baseline.row) else "int8_dynamic"
        traits = candidate.traits
        in_same_mode = {
            other.traits.precision for other in self._candidates if other.traits.optimize == traits.optimize
        }
        return traits.precision != suited and suited in in_same_mode

    def _expected_s(self, candidate: Candidate) -> float:
        """Returns how long the candidate's first probe will take at least."""
        cost = candidate.traits.cost
        guess_s = recurring_s(self._baseline.row) + _LEAST_SET_UP_S[cost]
        if cost == Cost.COMPILE:
            exports_s = [row.get("export_s") or 0 for other in self._candidates for row in other.probes.values()]
            guess_s = max(guess_s, _COMPILE_OVER_EXPORT * max(exports_s))
        expected_s = min(map(recurring_s, self._measured_rows(cost)), default=guess_s)
        return max(expected_s, _MORE_AFTER_CUT_OFF * candidate.cut_off_after_s)

    def _measured_rows(self, cost: Cost) -> list[Row]:
        """Returns the probes of that cost that ran to their end."""
        similar = [other for other in self._candidates if other.traits.cost == cost]
        return [row for other in similar for row in other.probes.values() if row["status"] == Status.OK]
