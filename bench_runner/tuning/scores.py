"""With labelled data: what a setting costs in accuracy, mIoU or SDR."""

import math
from contextlib import suppress

from bench_runner.benchmarks.spec import SeparationSpec
from bench_runner.config.compose.composer import Composer
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.core.row import Row, value_of
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.result import Score, TuneResult
from bench_runner.tuning.runner import BudgetedRunner

_COLUMN_BY_TASK = {"classification": "top1_accuracy", "segmentation": "miou", "separation": "sdr_db"}
_ROUNDING = {"top1_accuracy": 1e-9, "miou": 1e-4, "sdr_db": 0.01}  # A drop this small is none.


class Scorer:
    """Scores settings with the `validate` benchmark. Each takes a pass over the data, so only as time allows."""

    def __init__(self, plan: SearchPlan, runner: BudgetedRunner, budget: Budget) -> None:
        config = plan.config
        self._verify = config.verify
        self._runner = runner
        self._budget = budget
        is_labelled = config.data.is_real and config.has_samples(plan.benchmark)
        self._column: str | None = None  # stays None if there is nothing to score
        if is_labelled:
            self._column = _COLUMN_BY_TASK.get(config.model.task_name)
        self._values: dict[str, float | None] = {}  # by the run_id of a probe
        self.hints: list[str] = []

    def drop_of(self, row: Row, baseline_row: Row) -> str | None:
        """Returns both scores in words, if the row's is further below the baseline's than the limits allow for."""
        try:
            baseline_value = self._score(baseline_row, "your own setting")
            if baseline_value is None:
                return None
            value = self._score(row, "the answer")
        except OutOfTime:
            return None
        if value is not None and baseline_value - value > self._allowed_drop(baseline_value):
            return f"its {self._column} on the labelled data is {value:.4g}, and yours {baseline_value:.4g}"
        return None

    def score_front(self, result: TuneResult) -> dict[str, Score]:
        """Returns the scores of the front's points by run_id. The baseline and the answer are scored first."""
        baseline = result.baseline
        if not (self._column and baseline and len(result.front) > 1):
            return {}
        points = sorted(result.front, key=lambda point: (point is not baseline, point.row is not result.winner))
        with suppress(OutOfTime):
            for point in points:
                self._score(point.row, point.name)
        if not self._column:  # The first score showed that the labels are not the model's.
            return {}
        values = {run_id: value for run_id, value in self._values.items() if value is not None}
        if len(values) < 2:
            self.hints.append(f"There was no time to measure the change in {self._column}. Raise --budget.")
            return {}
        baseline_value = values.get(baseline.row["run_id"])
        if baseline_value is None:
            return {}
        return {run_id: Score(self._column, value, value - baseline_value) for run_id, value in values.items()}

    def _score(self, probe: Row, title: str) -> float | None:
        """Returns the score of a probe's setting, which is measured once. Raises OutOfTime."""
        if not self._column:
            return None
        run_id = probe["run_id"]
        if run_id not in self._values:
            timeout_s = self._runner.timeout_within(self._budget.spare_s)
            experiment = _validation_of(probe).with_unhashed(timeout_s=timeout_s)
            row = self._runner.run(experiment, f"Scoring {title} on the labelled data")
            self._values[run_id] = value_of(row, self._column)
            if len(self._values) == 1 and not self._values[run_id]:
                reason = row["error"] or "The data's labels do not seem to be the model's."
                self.hints.append(f"There is no {self._column} to compare. {reason}")
                self._column = None
                return None
        return self._values[run_id]

    def _allowed_drop(self, baseline_value: float) -> float:
        """Returns what the typed limits imply: each label that may change, or noise at the least SNR, twice over."""
        assert self._column is not None
        verify = self._verify
        rounding = _ROUNDING[self._column]
        if self._column != "sdr_db":
            return (1 - (verify.min_agreement or 1)) + rounding
        error = max(verify.tolerance or 0, 10 ** (-(verify.min_snr_db or math.inf) / 20))
        return max(rounding, 20 * math.log10(1 + error**2 * 10 ** (baseline_value / 10)))


def _validation_of(probe: Row) -> Experiment:
    """Returns the `validate` experiment with a probe's setting, and for a track its way of separating."""
    plain = probe["config"]
    if probe["float_layers"] is not None:
        float_layers = list(dict.fromkeys(probe["float_layers"]))
        plain = plain | {"precision": plain["precision"] | {"float_layers": float_layers}}
    track = plain["suite"].get("track") or {}
    separation = [
        f"suite.validate.{key}={track[key]}" for key in SeparationSpec.model_fields if track.get(key) is not None
    ]
    planner = Planner(Composer(), ["suite=validate", *separation, "variants=null"], multirun=False)
    (experiment,) = planner.derive([plain]).experiments
    return experiment.with_unhashed(launcher=plain["launcher"], output_dir=plain["output_dir"], name=plain["name"])
