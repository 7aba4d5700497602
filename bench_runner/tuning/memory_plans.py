"""For a training batch that does not fit: the step settings that are predicted to make it fit."""

from dataclasses import replace
from functools import partial

from bench_runner.backends.spec import EagerSpec
from bench_runner.benchmarks.spec import FUSABLE, TrainSpec
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.core import units
from bench_runner.memory.extrapolation import Prediction
from bench_runner.memory.need import Fits
from bench_runner.memory.plans import USERS_STEP, MemoryPlan, MemoryPlanner
from bench_runner.memory.prediction import Predictor
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.tuning.limits import MemoryBound
from bench_runner.tuning.plan import FUSED, SearchPlan


def with_memory_plans(plan: SearchPlan, cache: ProbeCache, memory: MemoryBound) -> SearchPlan:
    """Returns the same search if its batch surely fits as it is, or else one that holds the batch.

    In that, the user's own setting is tried with each memory plan, and every other setting with the first for its
    precision.
    """
    planners: dict[object, _PlansToTry] = {}

    def planner_for(experiment: Experiment) -> _PlansToTry:
        config = experiment.config.model_copy(update={"optimize": EagerSpec()})  # which needs no compiling
        key = (config.precision, repr(config.model))
        if key not in planners:
            planners[key] = _PlansToTry(config, plan, cache, memory)
        return planners[key]

    users_experiment, *other_experiments = plan.experiments
    users_planner = planner_for(users_experiment)
    if users_planner.plans == [USERS_STEP]:
        if plan.most == plan.least or users_planner.users_step_fits == "no":
            return plan
        hint = f"batch_size={plan.least * plan.step} fits, so larger ones were tried. --max-size would hold it."
        return replace(plan, hints=[*plan.hints, hint])

    experiments = [_with_plan(users_experiment, memory_plan) for memory_plan in users_planner.plans]
    experiments += [_with_plan(experiment, planner_for(experiment).plans[0]) for experiment in other_experiments]
    tweaks = list(plan.tweaks)
    if FUSED not in tweaks and "fused" not in plan.fixed_step_settings:
        tweaks.append(FUSED)
    return replace(
        plan,
        experiments=experiments,
        most=plan.least,
        finds_largest=False,
        tweaks=tweaks,
        hints=plan.hints + users_planner.hints,
        has_users_setting=plan.has_users_setting and USERS_STEP in users_planner.plans,
    )


def _with_plan(experiment: Experiment, memory_plan: MemoryPlan) -> Experiment:
    plain = experiment.config.with_options("train", **memory_plan).plain()
    return Experiment(signature(plain), plain)


class _PlansToTry:
    """The memory plans to measure for one precision of one model. It runs its small probes when it is made."""

    def __init__(self, config: Config, plan: SearchPlan, cache: ProbeCache, memory: MemoryBound) -> None:
        def judge(predictor: Predictor, prediction: Prediction) -> Fits:
            return predictor.overhead(predictor.kind, memory.counts_process).fits(prediction, memory.limit_bytes)

        self._options = config.suite["train"]
        self._batch_size = plan.least * plan.step
        predictor_for = partial(cache.predictor, benchmark="train")
        self._planner = MemoryPlanner(config, "train", self._batch_size, predictor_for, judge, plan.fixed_step_settings)
        self.hints: list[str] = []
        self.users_step_fits = self._predict_users_step()
        self.plans = self._find_plans()

    def _find_plans(self) -> list[MemoryPlan]:
        """Returns the least of each kind that is predicted to fit. Those that only may fit come after them."""
        if self.users_step_fits == "yes":
            return [USERS_STEP]
        predicted = list(self._planner.least_of_each_kind(always_both=True))
        if not predicted and isinstance(self._options, TrainSpec) and self._options.optimizer in FUSABLE:
            predicted = list(self._planner.least_of_each_kind({"fused": True}, always_both=True))
        self.hints += self._planner.hints
        sure_to_fit = [memory_plan for memory_plan, _, fits in predicted if fits == "yes"]
        may_fit = [memory_plan for memory_plan, _, fits in predicted if fits == "unsure"]
        plans = sure_to_fit + may_fit
        if self.users_step_fits == "unsure":
            plans.insert(0, USERS_STEP)
        return plans or [self._planner.most_frugal_plan()]  # Predictions can err, so a run has the last word.

    def _predict_users_step(self) -> Fits:
        try:
            _, prediction, fits = self._planner.predict(USERS_STEP)
        except WorkerFailed as failure:
            if failure.status == Status.OOM:
                return "no"
            return "yes"  # The search will meet that failure, and name it.
        if fits == "no":
            need = f"batch_size={self._batch_size} is predicted to need {units.size(prediction.bytes)}"
            self.hints.append(f"As it is, {need}, so it was not run.")
        return fits
