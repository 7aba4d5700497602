"""Finds the least accumulation and checkpointing that make a training batch fit, for `fit`, `tune` and `oom` rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.config.config import Config
from bench_runner.config.precision import Precision
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Fits
from bench_runner.memory.prediction import Predictor
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import OTHER_STATISTICS, Status

MemoryPlan = dict[str, Any]  # options of a training benchmark: accumulate, checkpointing and fused
USERS_STEP: MemoryPlan = {}  # changes none of them
Judge = Callable[[Predictor, Prediction], Fits]
Check = Callable[[Config], str | None]  # verifies a small experiment, and returns why it failed, if it did

_SHARES = (0.25, 0.5, 0.75, 1.0)


class PredictedPlan(NamedTuple):
    plan: MemoryPlan
    prediction: Prediction
    fits: Fits


class MemoryPlanner:
    """Predicts the memory plans of one precision of one model, and runs each probe only once it is needed."""

    def __init__(
        self,
        config: Config,
        benchmark: str,
        batch_size: int,
        predictor_for: Callable[[Config], Predictor],
        judge: Judge,
        fixed: Collection[str] = (),
        check: Check | None = None,
    ) -> None:
        """No plan changes the step settings in `fixed`. Without `check`, the caller has to verify accumulation."""
        options = config.suite[benchmark]
        assert isinstance(options, TrainSpec)
        self._options = options
        self._config = config
        self._benchmark = benchmark
        self._batch_size = batch_size
        self._predictor_for = predictor_for
        self._judge = judge
        self._check = check
        self._predictors: dict[str, Predictor] = {}
        self.excluded = set(fixed)  # and the step settings that turn out to be unsupported, or to change the step
        self.predicted: list[PredictedPlan] = []  # all so far that are not excluded
        self.hints: list[str] = []

    def predict(self, plan: MemoryPlan) -> PredictedPlan:
        """Returns a plan's peak, and whether it fits. Raises WorkerFailed."""
        predictor = self._predictor_of(plan)
        prediction = predictor.at(self._batch_size, micro_batches=plan.get("accumulate"))
        self._exclude_accumulation_over_batch_norm(predictor)
        return PredictedPlan(plan, prediction, self._judge(predictor, prediction))

    def least_of_each_kind(self, base: MemoryPlan = USERS_STEP, always_both: bool = False) -> Iterator[PredictedPlan]:
        """Yields the least accumulation, the least checkpointing, and if neither surely fits the least of both.

        Before a plan that surely fits come the lesser ones of its kind that only may. With `always_both`, all of the
        checkpointing gets its accumulation even where accumulation alone would do.
        """
        counts = self._micro_batch_counts()
        accumulating = list(self._up_to_a_sure_fit([base | {"accumulate": count} for count in counts]))
        yield from accumulating
        shares = [share for share in _SHARES if share > (self._options.checkpointing or 0)]
        if not shares:
            return
        all_checkpointed = base | {"checkpointing": 1.0}
        fits_with_all = self._fits(all_checkpointed)
        if fits_with_all != "no":
            if 0.5 in shares and self._fits(base | {"checkpointing": 0.5}) == "no":
                shares = [share for share in shares if share > 0.5]
            yield from self._up_to_a_sure_fit([base | {"checkpointing": share} for share in shares])
        accumulation_fits = any(predicted.fits == "yes" for predicted in accumulating)
        if fits_with_all != "yes" and (always_both or not accumulation_fits):
            yield from self._up_to_a_sure_fit([all_checkpointed | {"accumulate": count} for count in counts])

    def most_frugal_plan(self) -> MemoryPlan:
        """Returns all of the checkpointing and accumulation that is not excluded."""
        plan: MemoryPlan = {"checkpointing": 1.0}
        counts = self._micro_batch_counts()
        if counts:
            plan["accumulate"] = counts[-1]
        return {name: value for name, value in plan.items() if name not in self.excluded}

    def _up_to_a_sure_fit(self, plans: Sequence[MemoryPlan]) -> Iterator[PredictedPlan]:
        """Yields the plans that may fit, and stops after the first that surely does."""
        for plan in plans:
            predicted = self._attempt(plan)
            if predicted and predicted.fits != "no":
                yield predicted
                if predicted.fits == "yes":
                    return

    def _fits(self, plan: MemoryPlan) -> Fits:
        predicted = self._attempt(plan)
        return predicted.fits if predicted else "no"

    def _attempt(self, plan: MemoryPlan) -> PredictedPlan | None:
        """Returns a plan's prediction, or None if it is excluded or its probes fail."""
        if self.excluded & plan.keys():
            return None
        try:
            predicted = self.predict(plan)
        except WorkerFailed as failure:
            if failure.status != Status.OOM and len(plan) == 1:
                (name,) = plan
                self._exclude(name, str(failure))
            return None
        if "accumulate" in plan:
            self._check_accumulation(self._predictor_of(plan))
        if self.excluded & plan.keys():
            return None
        self.predicted.append(predicted)
        return predicted

    def _predictor_of(self, plan: MemoryPlan) -> Predictor:
        probed = dict(plan)
        if "accumulate" in probed:
            probed["accumulate"] = 2  # From the second micro-batch on, a step holds the same.
        key = repr(probed)
        if key not in self._predictors:
            self._predictors[key] = self._predictor_for(self._config.with_options(self._benchmark, **probed))
        return self._predictors[key]

    def _micro_batch_counts(self) -> list[int]:
        """Returns the divisors of a rank's batch and the powers of two, beyond the user's own count."""
        items = self._batch_size // self._config.ranks_of(self._benchmark)
        counts = range((self._options.accumulate or 1) + 1, items + 1)
        return [count for count in counts if items % count == 0 or count.bit_count() == 1]

    def _exclude_accumulation_over_batch_norm(self, predictor: Predictor) -> None:
        if predictor.columns.get("batch_norm_layers"):
            self._exclude("accumulate", OTHER_STATISTICS)

    def _check_accumulation(self, predictor: Predictor) -> None:
        """Compares two micro-batches with their whole batch, once. Any code may take statistics over a batch."""
        if not self._check or "accumulate" in self.excluded:
            return
        problem = self._check(predictor.smallest_config().model_copy(update={"precision": Precision()}))
        self._check = None
        if problem:
            self._exclude("accumulate", f"On a small batch it failed its check against the plain step: {problem}")

    def _exclude(self, name: str, reason: str) -> None:
        if name not in self.excluded:
            self.excluded.add(name)
            self.hints.append(f"suite.{self._benchmark}.{name} was not tried. {reason}")


def plan_overrides(plan: MemoryPlan, benchmark: str) -> list[str]:
    """Returns a plan as it is typed on the command line."""
    return [f"suite.{benchmark}.{name}={value:g}" for name, value in plan.items()]
