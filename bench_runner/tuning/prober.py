"""The real `Prober`, which runs each probe as a stored experiment of the search's sweep."""

from collections.abc import Sequence

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.config.experiment import Experiment
from bench_runner.core.row import Row
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.run.listener import Listener
from bench_runner.status import Status
from bench_runner.tuning.budget import Budget
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.limits import MemoryBound
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.probe import Ladder, Probe
from bench_runner.tuning.probe_config import ProbeConfig
from bench_runner.tuning.runner import BudgetedRunner
from bench_runner.tuning.scores import Scorer
from bench_runner.tuning.size_prediction import predict_largest
from bench_runner.tuning.song import Song
from bench_runner.tuning.tweaks import ladders_for, why_tiling_is_kept
from bench_runner.verify.curves.check import NOT_CHECKED
from bench_runner.verify.curves.judging import CannotProve


class SweepProber:
    """See `Prober` for what its methods promise."""

    def __init__(
        self, plan: SearchPlan, cache: ProbeCache, memory: MemoryBound, budget: Budget, listener: Listener
    ) -> None:
        self.plan = plan
        self._cache = cache
        self._memory = memory
        self._budget = budget
        self._runner = BudgetedRunner(plan, cache, budget, listener)
        self.scorer = Scorer(plan, self._runner, budget)
        self.hints: list[str] = []
        options = plan.config.suite[plan.benchmark]
        self._has_song = isinstance(options, TrackSpec) and options.split
        self._song = Song.as_planned(plan.config) if self._has_song else None
        self._first_ok_row: Row | None = None
        self._float_layers: dict[int, list[str]] = {}  # by the index of a candidate

    def run(self, probe: Probe) -> Row:
        if self._has_song and not self._song:
            row = self._runner.run(self._config_of(probe).first_look(), "Finding the model's chunk")
            if row["status"] != Status.OK:
                return row
            self._song = Song.as_measured(self.plan.config, row)
        verb = "Confirming" if probe.confirms else "Trying"
        activity = f"{verb} {probe.candidate.name}{self.plan.sizes.at(probe.size)}"
        if probe.size in self.plan.larger_batches:
            activity += f" at batch_size={probe.size}"
        row = self._runner.run(self.experiment_for(probe), activity)
        if self.plan.config.verify.steps:
            _refuse_unchecked_curve(row)
        if row["status"] == Status.OK:
            self._first_ok_row = self._first_ok_row or row
            self._runner.may_cut_off = True
            if row["float_layers"] is not None:
                self._float_layers.setdefault(probe.candidate.index, list(dict.fromkeys(row["float_layers"])))
        return row

    def is_stored(self, probe: Probe) -> bool:
        return self._cache.has_timed(self.experiment_for(probe))

    def predict_largest(self, candidate: Candidate) -> int | None:
        return predict_largest(candidate, self.plan.sizes, self._memory, self._cache)

    def ladders(self) -> Sequence[Ladder]:
        assert self._first_ok_row is not None
        hint = self._song and why_tiling_is_kept(self._song, self._first_ok_row)
        if hint:
            self.hints.append(hint)
        return ladders_for(self.plan, self._song, self._first_ok_row)

    def score_drop(self, row: Row, baseline_row: Row) -> str | None:
        return self.scorer.drop_of(row, baseline_row)

    def experiment_for(self, probe: Probe) -> Experiment:
        return self._config_of(probe).experiment()

    def _config_of(self, probe: Probe) -> ProbeConfig:
        allowed_s = self._budget.for_confirming_s if probe.confirms else self._budget.for_a_probe_s
        curve_steps = None
        if probe.confirms and probe.baseline:
            curve_steps = self._budget.curve_steps(probe.candidate.probes[probe.size], probe.baseline.row)
        return ProbeConfig(
            curve_steps=curve_steps,
            probe=probe,
            plan=self.plan,
            song=self._song,
            float_layers=self._float_layers.get(probe.candidate.index),
            budget_s=self._budget.limit_s,
            slack_s=self._budget.for_probes_s,
            timeout_s=self._runner.timeout_within(allowed_s),
        )


def _refuse_unchecked_curve(row: Row) -> None:
    """The user asked for the curve, and no setting has one if the baseline has none."""
    for warning in (row["warnings"] or "").splitlines():
        if warning.startswith(NOT_CHECKED):
            raise CannotProve(warning)
