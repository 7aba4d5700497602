"""With labelled data: what the points of a front cost in accuracy, mIoU or SDR."""

from contextlib import suppress

from bench_runner.analysis.search.budget import Budget, OutOfTime
from bench_runner.analysis.tuning import Tuning
from bench_runner.plan.compose.composer import Composer
from bench_runner.plan.experiment import Experiment
from bench_runner.plan.planner import Planner
from bench_runner.specs.benchmarks import SeparationSpec
from bench_runner.store.rows import Row
from bench_runner.tree import Tree
from bench_runner.workflows.tune.probes import Prober
from bench_runner.workflows.tune.search import Search

_SCORES = {"classification": "top1_accuracy", "segmentation": "miou", "separation": "sdr_db"}


def scores_of(search: Search, tuning: Tuning, prober: Prober, budget: Budget) -> dict[str, Tree]:
    """By the run of each point. The user's own setting and the answer go first, and the rest as time allows."""
    name, values = _SCORES.get(search.config.model.task_name), dict[str, float]()
    is_labelled = search.config.data.is_real and search.config.has_samples(search.benchmark)
    if not (name and is_labelled and tuning.own and len(tuning.front) > 1):
        return {}
    points = sorted(tuning.front, key=lambda point: (point is not tuning.own, point.row is not tuning.winner))
    with suppress(OutOfTime):
        for point in points:
            experiment = _validation_of(point.row).with_unhashed(timeout_s=prober.time_limit(budget.spare_s))
            row = prober.run(experiment, f"Scoring {point.name} on the labelled data")
            if point is tuning.own and not row[name]:
                cause = row["error"] or "The data's labels do not seem to be the model's."
                prober.quality.hints[f"There is no {name} to compare. {cause}"] = None
                return {}
            if row[name] is not None:
                values[point.row["run_id"]] = row[name]
    if len(values) < 2:
        prober.quality.hints[f"There was no time to measure the change in {name}. Raise --budget."] = None
        return {}
    own = values[tuning.own.row["run_id"]]
    return {run: {"name": name, "value": value, "change": value - own} for run, value in values.items()}


def _validation_of(row: Row) -> Experiment:
    plain, separates = row["config"], row["config"]["suite"].get("track") or {}
    if row["float_layers"] is not None:
        plain = plain | {"precision": plain["precision"] | {"float_layers": list(dict.fromkeys(row["float_layers"]))}}
    kept = [name for name in SeparationSpec.model_fields if separates.get(name) is not None]
    overrides = ["suite=validate", *(f"suite.validate.{name}={separates[name]}" for name in kept), "variants=null"]
    (experiment,) = Planner(Composer(), overrides, multirun=False).derive([plain]).experiments
    return experiment.with_unhashed(**{key: plain[key] for key in ("launcher", "output_dir", "name")})
