"""The runs of one search of a training script: the baseline that all are compared with, and the time that they have."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from bench_runner.portable.train_setting import TrainSetting, TrainTarget
from bench_runner.scripts.failures import ScriptError
from bench_runner.tuning.training.facts import is_about_draws
from bench_runner.tuning.training.plan import TrainingLimits
from bench_runner.tuning.training.runs import LEAST_STEPS, Replica, TimedTraining
from bench_runner.tuning.training.speed import Window
from bench_runner.verify.curves.curves import TrainingRun
from bench_runner.verify.curves.judging import REPLICAS, CannotProve, data_difference, refuse_diverging

MOST_RUNS = 80
_STEPS = 300  # of the proof, unless verify.steps says otherwise
_LEAST_PROOF_S = 8.0  # Quick steps are taken for this long.
_SHARE_FOR_PROOF = 0.45  # of a budget
_BASELINE_S = 30.0  # in which a short script shows that it ends
_BASELINE_WITHOUT_BUDGET_S = 180.0
_SCREENING_S = 4.0
_ENOUGH_SCREENED_STEPS = 16  # of slow ones, unless they take longer than this:
_LONGEST_SCREENING_S = 16.0
_STRETCH_FOR_EPOCHS = 3  # Screening takes this many times as long, if that reaches a third epoch.
_SLOWEST = 4  # times the baseline's time, after which a run is given up
_WITHOUT_BUDGET_S = 1800.0  # for a run's start, and for compiling
_LEAST_RUN_LIMIT_S = 30.0


class Runner(Protocol):
    def baseline(self, steps: int, seconds: float, least_s: float, most_s: float) -> TimedTraining: ...

    def replica(self, replica: Replica, steps: int, seconds: float) -> TimedTraining: ...

    def tuned(self, setting: TrainSetting, target: TrainTarget, steps: int, seconds: float) -> TimedTraining: ...


class TrainingSession:
    """Making one runs the script twice. It raises CannotProve for a script that diverges, or cannot be replayed."""

    def __init__(self, runner: Runner, limits: TrainingLimits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits = limits
        self.runs = 1
        self._runner = runner
        self._clock = clock
        self._start_s = clock()
        self.baseline = self._run_baseline()
        self.facts = self.baseline.facts
        self.target = TrainTarget(
            device_type=self.facts.device_type, cores=self.facts.cores, modules=self.facts.modules
        )
        self.proof_steps = self._choose_proof_steps()
        self.screening_steps = self._choose_screening_steps()
        refuse_diverging(self.baseline.training.first(self.proof_steps))
        self.repeat = self.replica(Replica(), self.screening_steps)
        _refuse_other_data(self.repeat.training, self.baseline.training)

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._start_s

    @property
    def left_s(self) -> float:
        return (self.limits.budget_s or math.inf) - self.elapsed_s

    @property
    def for_screening_s(self) -> float:
        if self.runs >= MOST_RUNS - 8 * REPLICAS:
            return 0.0
        return self.left_s - 2 * REPLICAS * self.run_s(self.proof_steps)

    def run_s(self, steps: int) -> float:
        """Returns what a run of the baseline takes."""
        return self.baseline.ends_s[steps - 1] + self._around_run_s

    def steps_within(self, seconds: float) -> int:
        """Returns the steps that a run of the baseline takes in that time, and at least the fewest that count."""
        return max(LEAST_STEPS, sum(end_s + self._around_run_s <= seconds for end_s in self.baseline.ends_s))

    def replica(self, replica: Replica, steps: int) -> TimedTraining:
        self.runs += 1
        return _whole(self._runner.replica(replica, steps, self._limit_s(steps)), steps)

    def tuned(self, setting: TrainSetting, steps: int, compiling_s: float = _WITHOUT_BUDGET_S) -> TimedTraining:
        """Raises ScriptError if the script fails with the setting, and OutOfTime if it is too slow."""
        self.runs += 1
        seconds = self._limit_s(steps)
        if setting.compile:
            seconds = min(compiling_s, _WITHOUT_BUDGET_S + seconds)
        return _whole(self._runner.tuned(setting, self.target, steps, seconds), steps)

    def _limit_s(self, steps: int) -> float:
        return max(_LEAST_RUN_LIMIT_S, _SLOWEST * self.run_s(steps))

    def _run_baseline(self) -> TimedTraining:
        budget_s = self.limits.budget_s
        most_s = _BASELINE_WITHOUT_BUDGET_S
        if budget_s:
            most_s = _SHARE_FOR_PROOF * budget_s / (2 * REPLICAS)
        elif self.limits.steps:
            most_s = 30 * 24 * 3600.0
        seconds = most_s + max(_LEAST_RUN_LIMIT_S, budget_s / 3 if budget_s else _WITHOUT_BUDGET_S)
        steps = max(LEAST_STEPS, self.limits.steps or _STEPS)
        baseline = self._runner.baseline(steps, seconds, least_s=min(most_s, _BASELINE_S), most_s=most_s)
        self._around_run_s = max(0.0, self.elapsed_s - baseline.wall_s)
        return baseline

    def _choose_proof_steps(self) -> int:
        steps = self.limits.steps or max(_STEPS, self.steps_within(self.run_s(1) + _LEAST_PROOF_S))
        if self.limits.budget_s:
            share_s = _SHARE_FOR_PROOF * self.limits.budget_s / (2 * REPLICAS)
            steps = min(steps, self.steps_within(max(share_s, self.run_s(1) + share_s / 2)))
        return min(max(LEAST_STEPS, steps), self.baseline.steps)

    def _choose_screening_steps(self) -> int:
        enough = Window.of(self.facts, TrainSetting()).warm_up + _ENOUGH_SCREENED_STEPS
        enough = min(enough, self.steps_within(self.run_s(1) + _LONGEST_SCREENING_S))
        steps = max(enough, self.steps_within(self.run_s(1) + _SCREENING_S))
        for loader in self.facts.loaders.values():
            for third_epoch in loader.epoch_steps[2:3]:
                if steps < third_epoch <= _STRETCH_FOR_EPOCHS * steps:
                    steps = third_epoch
        return min(steps, self.proof_steps)


class OutOfTime(ScriptError):
    """A run did not reach its last step."""


def _whole(run: TimedTraining, steps: int) -> TimedTraining:
    """A script that ends by itself may take fewer steps, as one does that stops at some loss."""
    is_cut_short = run.steps < steps - (run.ranks > 1) and not run.has_finished
    if is_cut_short or run.steps < LEAST_STEPS - 1:
        raise OutOfTime(f"The script took only {run.steps} of {steps} steps in its time.")
    return run


def _refuse_other_data(repeat: TrainingRun, baseline: TrainingRun) -> None:
    def batches_of(run: TrainingRun) -> TrainingRun:
        return TrainingRun(run.curves, {name: data for name, data in run.data.items() if not is_about_draws(name)})

    difference = data_difference(batches_of(repeat), batches_of(baseline))
    if difference:
        source, step = difference
        raise CannotProve(
            f"The script's data cannot be replayed: in two runs from the same seed, {source} differ from step {step}. "
            "Python, NumPy and torch were seeded, so look for a generator without a seed, such as default_rng(), "
            "or for data that changes, such as a stream."
        )
