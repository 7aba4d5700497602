"""For a training batch that does not fit: the step settings that are predicted to make it fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bench_runner.backends.spec import EagerSpec
from bench_runner.benchmarks.spec import FUSABLE, TrainSpec
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.core import units
from bench_runner.memory.need import Fits
from bench_runner.memory.prediction import Predictor
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import OTHER_STATISTICS, Status
from bench_runner.tuning.limits import MemoryBound
from bench_runner.tuning.plan import FUSED, SearchPlan

MemoryPlan = dict[str, Any]  # options of suite.train: accumulate, checkpointing and fused
USERS_STEP: MemoryPlan = {}  # changes none of them


def with_memory_plans(plan: SearchPlan, cache: ProbeCache, memory: MemoryBound) -> SearchPlan:
    """Returns the same search if its batch surely fits as it is, or else one that holds the batch.

    In that, the user's own setting is tried with each memory plan, and every other setting with the first for its
    precision.
    """
    planners: dict[object, _MemoryPlanner] = {}

    def planner_for(experiment: Experiment) -> _MemoryPlanner:
        config = experiment.config.model_copy(update={"optimize": EagerSpec()})  # which needs no compiling
        key = (config.precision, repr(config.model))
        if key not in planners:
            planners[key] = _MemoryPlanner(config, plan, cache, memory)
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


class _MemoryPlanner:
    """Finds the memory plans for one precision of one model. It runs its small probes when it is made."""

    def __init__(self, config: Config, plan: SearchPlan, cache: ProbeCache, memory: MemoryBound) -> None:
        self._config = config
        self._cache = cache
        self._memory = memory
        self._batch_size = plan.least * plan.step
        self._fixed = set(plan.fixed_step_settings)
        self._excluded = set(self._fixed)  # and the step settings that turn out to be unsupported
        self._predictors: dict[str, Predictor] = {}
        self.hints: list[str] = []
        self.users_step_fits = self._predict_users_step()
        self.plans = self._find_plans()

    def _find_plans(self) -> list[MemoryPlan]:
        """Returns the least of each kind that is predicted to fit. Those that only may fit come after them."""
        if self.users_step_fits == "yes":
            return [USERS_STEP]
        predicted = list(self._least_of_each_kind({}))
        options = self._config.suite["train"]
        if not predicted and isinstance(options, TrainSpec) and options.optimizer in FUSABLE:
            predicted = list(self._least_of_each_kind({"fused": True}))
        sure_to_fit = [memory_plan for memory_plan, fits in predicted if fits == "yes"]
        may_fit = [memory_plan for memory_plan, fits in predicted if fits == "unsure"]
        plans = sure_to_fit + may_fit
        if self.users_step_fits == "unsure":
            plans.insert(0, USERS_STEP)
        return plans or [self._most_frugal_plan()]

    def _least_of_each_kind(self, base: MemoryPlan) -> Iterator[tuple[MemoryPlan, Fits]]:
        """Yields the least accumulation, and the least checkpointing, or all of it with the least accumulation."""
        counts = self._micro_batch_counts()
        yield from self._up_to_a_sure_fit([base | {"accumulate": count} for count in counts])
        all_checkpointed = base | {"checkpointing": 1.0}
        if self._fits(all_checkpointed) == "no":
            yield from self._up_to_a_sure_fit([all_checkpointed | {"accumulate": count} for count in counts])
        elif self._fits(base | {"checkpointing": 0.5}) == "no":
            yield from self._up_to_a_sure_fit([base | {"checkpointing": 0.75}, all_checkpointed])
        else:
            yield from self._up_to_a_sure_fit([base | {"checkpointing": share} for share in (0.25, 0.5, 0.75, 1.0)])

    def _up_to_a_sure_fit(self, plans: Sequence[MemoryPlan]) -> Iterator[tuple[MemoryPlan, Fits]]:
        """Yields the plans that may fit, and stops after the first that surely does."""
        for memory_plan in plans:
            fits = self._fits(memory_plan)
            if fits != "no":
                yield memory_plan, fits
            if fits == "yes":
                return

    def _micro_batch_counts(self) -> list[int]:
        """Returns the batch's divisors and the powers of two, unless accumulation is ruled out."""
        if not self._may_accumulate():
            return []
        counts = range(2, self._batch_size + 1)
        return [count for count in counts if self._batch_size % count == 0 or count.bit_count() == 1]

    def _may_accumulate(self) -> bool:
        if "accumulate" in self._fixed:
            return False
        has_batch_norm = any(predictor.columns.get("batch_norm_layers") for predictor in self._predictors.values())
        if has_batch_norm:
            self.hints.append(f"Accumulation was not tried. {OTHER_STATISTICS}")
        return not has_batch_norm

    def _most_frugal_plan(self) -> MemoryPlan:
        """Returns the plan to run if none is predicted to fit. Predictions can err, so a run has the last word."""
        memory_plan: MemoryPlan = {"checkpointing": 1.0}
        if self._may_accumulate() and self._batch_size > 1:
            memory_plan["accumulate"] = self._batch_size
        return {name: value for name, value in memory_plan.items() if name not in self._excluded}

    def _predict_users_step(self) -> Fits:
        try:
            fits, predicted_bytes = self._predict(USERS_STEP)
        except WorkerFailed as failure:
            if failure.status == Status.OOM:
                return "no"
            return "yes"  # The search will meet that failure, and name it.
        if fits == "no":
            need = f"batch_size={self._batch_size} is predicted to need {units.size(predicted_bytes)}"
            self.hints.append(f"As it is, {need}, so it was not run.")
        return fits

    def _fits(self, memory_plan: MemoryPlan) -> Fits:
        if self._excluded & memory_plan.keys():
            return "no"
        try:
            fits, _ = self._predict(memory_plan)
        except WorkerFailed as failure:
            if failure.status != Status.OOM and len(memory_plan) == 1:
                (name,) = memory_plan
                self._excluded.add(name)
                self.hints.append(f"suite.train.{name} was not tried. {failure}")
            return "no"
        return fits

    def _predict(self, memory_plan: MemoryPlan) -> tuple[Fits, int]:
        """Returns whether the batch fits with a plan, and its predicted peak. Raises WorkerFailed."""
        probed = dict(memory_plan)
        if "accumulate" in probed:
            probed["accumulate"] = 2  # From the second micro-batch on, a step holds the same.
        key = repr(probed)
        if key not in self._predictors:
            self._predictors[key] = self._cache.predictor(self._config.with_options("train", **probed), "train")
        predictor = self._predictors[key]
        prediction = predictor.at(self._batch_size, micro_batches=memory_plan.get("accumulate"))
        overhead = predictor.overhead(predictor.kind, self._memory.counts_process)
        return overhead.fits(prediction, self._memory.limit_bytes), prediction.bytes
