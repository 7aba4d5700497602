"""Runs a search's experiments within its budget."""

import math

from bench_runner.config.experiment import Experiment
from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.run.listener import Listener
from bench_runner.store.settings import was_cut_off
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.plan import SearchPlan

_LEAST_TIMEOUT_S = 1.0


class BudgetedRunner:
    """Turns what is left of the budget into an experiment's `timeout_s`, and a timeout back into OutOfTime."""

    def __init__(self, plan: SearchPlan, cache: ProbeCache, budget: Budget, listener: Listener) -> None:
        self._plan = plan
        self._cache = cache
        self._budget = budget
        self._listener = listener
        self.may_cut_off = False  # Until something has run there is no answer, so the budget cuts nothing off.

    def timeout_within(self, allowed_s: float) -> float | None:
        """Returns the `timeout_s` of an experiment that the budget allows that much time."""
        users_timeout_s = self._plan.config.timeout_s
        if self.may_cut_off and allowed_s < (users_timeout_s or math.inf):
            return max(_LEAST_TIMEOUT_S, round(allowed_s, 1))
        return users_timeout_s

    def run(self, experiment: Experiment, activity: str) -> Row:
        """Returns the experiment's row. Raises OutOfTime if the budget has set its timeout, and that ends it.

        `activity` is shown to the user, unless the row is stored already.
        """
        timeout_s = experiment.plain["timeout_s"]
        is_budgeted = timeout_s != self._plan.config.timeout_s
        if not self._cache.has_timed(experiment):
            if is_budgeted and timeout_s <= _LEAST_TIMEOUT_S:
                raise OutOfTime
            clock = units.clock(self._budget.spent_s)
            if self._plan.budget_s:
                clock += f" of {units.clock(self._plan.budget_s)}"
            self._listener.note(f"{clock}: {activity}.")
        row = self._cache.timed(experiment)
        if is_budgeted and was_cut_off(row):
            raise OutOfTime
        return row
