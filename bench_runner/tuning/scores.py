"""With labelled data: what the points of a front cost in accuracy, mIoU or SDR."""

import math
from contextlib import suppress

from bench_runner.benchmarks.spec import SeparationSpec
from bench_runner.config.compose.composer import Composer
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.tuning.budget import Budget, OutOfTime
from bench_runner.tuning.options import Search
from bench_runner.tuning.probes import Prober
from bench_runner.tuning.search import Tuning

_SCORES = {"classification": "top1_accuracy", "segmentation": "miou", "separation": "sdr_db"}
_ROUNDING = {"top1_accuracy": 1e-9, "miou": 1e-4, "sdr_db": 0.01}  # a drop that is none


class Scores:
    """Each takes a pass over the data, so it is measured once, and only as time allows."""

    def __init__(self, search: Search, prober: Prober, budget: Budget) -> None:
        self._verify, self._prober, self._budget = search.config.verify, prober, budget
        is_labelled = search.config.data.is_real and search.config.has_samples(search.benchmark)
        self._name = _SCORES.get(search.config.model.task_name) if is_labelled else None
        self._values: dict[str, float | None] = {}  # by run

    def drop_of(self, row: Row, own_row: Row) -> str | None:
        """If it scores further below the user's own setting than the limits on quality allow for."""
        with suppress(OutOfTime):
            own = self._of(own_row, "your own setting")
            if (
                own is not None
                and (value := self._of(row, "the answer")) is not None
                and own - value > self._allowed(own)
            ):
                return f"its {self._name} on the labelled data is {value:.4g}, and yours {own:.4g}"
        return None

    def of_front(self, tuning: Tuning) -> dict[str, Tree]:
        """By the run of each point. The user's own setting and the answer go first."""
        if not (self._name and tuning.own and len(tuning.front) > 1):
            return {}
        points = sorted(tuning.front, key=lambda point: (point is not tuning.own, point.row is not tuning.winner))
        with suppress(OutOfTime):
            for point in points:
                self._of(point.row, point.name)
        values = {run: value for run, value in self._values.items() if value is not None}
        if self._name and len(values) < 2:
            self._prober.quality.hints[f"There was no time to measure the change in {self._name}. Raise --budget."] = (
                None
            )
        if not self._name or (own := values.get(tuning.own.row["run_id"])) is None or len(values) < 2:
            return {}
        return {run: {"name": self._name, "value": value, "change": value - own} for run, value in values.items()}

    def _of(self, point: Row, title: str) -> float | None:
        if not self._name:
            return None
        if point["run_id"] not in self._values:
            experiment = _validation_of(point).with_unhashed(timeout_s=self._prober.time_limit(self._budget.spare_s))
            row = self._prober.run(experiment, f"Scoring {title} on the labelled data")
            self._values[point["run_id"]] = row[self._name]
            if len(self._values) == 1 and not row[self._name]:
                cause = row["error"] or "The data's labels do not seem to be the model's."
                self._prober.quality.hints[f"There is no {self._name} to compare. {cause}"] = None
                self._name = None
                return None
        return self._values[point["run_id"]]

    def _allowed(self, own: float) -> float:
        """What the typed limits imply: each label that may change, or noise at the least SNR, twice over."""
        verify = self._verify
        if self._name != "sdr_db":
            return (1 - (verify.min_agreement or 1)) + _ROUNDING[self._name or ""]
        error = max(verify.tolerance or 0, 10 ** (-(verify.min_snr_db or math.inf) / 20))
        return max(_ROUNDING["sdr_db"], 20 * math.log10(1 + error**2 * 10 ** (own / 10)))


def _validation_of(row: Row) -> Experiment:
    plain, separates = row["config"], row["config"]["suite"].get("track") or {}
    if row["float_layers"] is not None:
        plain = plain | {"precision": plain["precision"] | {"float_layers": list(dict.fromkeys(row["float_layers"]))}}
    kept = [name for name in SeparationSpec.model_fields if separates.get(name) is not None]
    overrides = ["suite=validate", *(f"suite.validate.{name}={separates[name]}" for name in kept), "variants=null"]
    (experiment,) = Planner(Composer(), overrides, multirun=False).derive([plain]).experiments
    return experiment.with_unhashed(**{key: plain[key] for key in ("launcher", "output_dir", "name")})
