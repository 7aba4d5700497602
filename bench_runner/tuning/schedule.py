"""The order in which candidates get their first probe, and how the budget is shared among them."""

import statistics
from collections.abc import Sequence
from enum import IntEnum, auto

from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.settings import ran_on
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

    EAGER = auto()
    FP32 = auto()  # in a runtime, like the next five
    HALF_ON_A_GPU = auto()
    SUITED_INT8 = auto()
    ONLY_INT8 = auto()  # of a runtime that lacks the kind that suits the model
    HALF_ON_A_CPU = auto()
    LATER_EAGER = auto()  # bf16 on a CPU, and what had no time in its own turn
    OTHER_INT8 = auto()
    COMPILER = auto()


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
        return self._turn_of(candidate) <= Turn.ONLY_INT8

    def has_time_for(self, candidate: Candidate, waiting: Sequence[Candidate]) -> bool:
        expected_s = self._expected_s(candidate)
        if expected_s > self._budget.for_a_probe_s:
            return False
        return not _keeps_runtimes_waiting(candidate, waiting) or _LEAST_ALLOWANCE * expected_s <= self._for_eager_s

    def allowance_s(self, candidate: Candidate, waiting: Sequence[Candidate]) -> float:
        """Returns the time for a probe that leaves the waiting ones theirs.

        The first export is not held back, since the others would each have to start it again.
        """
        if _keeps_runtimes_waiting(candidate, waiting):
            return self._for_eager_s
        available_s = self._budget.for_probes_s
        if candidate.traits.cost != Cost.NONE and not self._measured_rows(candidate.traits.cost):
            return available_s
        held_back_s = sum(self._expected_s(other) for other in waiting)
        return max(available_s - held_back_s, _LEAST_ALLOWANCE * self._expected_s(candidate))

    @property
    def _for_eager_s(self) -> float:
        return _SHARE_FOR_EAGER * self._budget.limit_s - self._budget.spent_s

    def _turn_of(self, candidate: Candidate) -> Turn:
        traits = candidate.traits
        is_on_accelerator = ran_on(self._baseline.row).is_accelerator
        if traits.cost == Cost.NONE:
            is_long_shot = traits.is_optional and traits.computes_in != "fp32" and not is_on_accelerator
            return Turn.LATER_EAGER if is_long_shot or candidate.lacked_time else Turn.EAGER
        if traits.cost == Cost.COMPILE or traits.optimize == "jit":
            return Turn.COMPILER
        if traits.computes_in == "fp32":
            return Turn.FP32
        if traits.computes_in == "int8":
            return self._turn_of_int8(candidate)
        return Turn.HALF_ON_A_GPU if is_on_accelerator else Turn.HALF_ON_A_CPU

    def _turn_of_int8(self, candidate: Candidate) -> Turn:
        """Dynamic int8 needs no calibration and suits matrix products. Convolutions need the static kind."""
        suited = "int8" if is_convolutional(self._baseline.row) else "int8_dynamic"
        if candidate.traits.precision == suited:
            return Turn.SUITED_INT8
        in_same_mode = [other for other in self._candidates if other.traits.optimize == candidate.traits.optimize]
        if any(other.traits.precision == suited for other in in_same_mode):
            return Turn.OTHER_INT8
        return Turn.ONLY_INT8

    def _expected_s(self, candidate: Candidate) -> float:
        """Returns how long the candidate's first probe is likely to take."""
        cost = candidate.traits.cost
        guess_s = recurring_s(self._baseline.row) + _LEAST_SET_UP_S[cost]
        if cost == Cost.COMPILE:
            exports_s = [row.get("export_s") or 0 for other in self._candidates for row in other.probes.values()]
            guess_s = max(guess_s, _COMPILE_OVER_EXPORT * max(exports_s))
        expected_s = statistics.median([*map(recurring_s, self._measured_rows(cost))] or [guess_s])
        return max(expected_s, _MORE_AFTER_CUT_OFF * candidate.cut_off_after_s)

    def _measured_rows(self, cost: Cost) -> list[Row]:
        """Returns the probes of that cost that ran to their end. The baseline's have no check and no pairs."""
        challengers = [other for other in self._candidates if other is not self._baseline.candidate]
        similar = [other for other in challengers if other.traits.cost == cost]
        return [row for other in similar for row in other.probes.values() if row["status"] == Status.OK]


def _keeps_runtimes_waiting(candidate: Candidate, waiting: Sequence[Candidate]) -> bool:
    is_optional_eager = candidate.traits.cost == Cost.NONE and candidate.traits.is_optional
    return is_optional_eager and any(other.traits.cost != Cost.NONE for other in waiting)
