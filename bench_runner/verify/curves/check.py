"""`verify.steps`: trains a setting, its baseline and the baseline's replicas in fresh workers, and judges them."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

from bench_runner.benchmarks.spec import PipelineSpec, TrainSpec
from bench_runner.config.baseline import data_variant_of, original_of, reference_of, variant_of
from bench_runner.config.config import EXAMPLE, NOISE, Config
from bench_runner.config.setting import Baseline
from bench_runner.config.signature import signature
from bench_runner.config.variants import step_settings
from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.protocol import Requests, TrainingOrder
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.verify.basis import shares_weights
from bench_runner.verify.curves.curves import LOSS, TrainingRun, Update
from bench_runner.verify.curves.judging import (
    JITTER,
    REPLICAS,
    RUNS,
    CannotProve,
    data_difference,
    judge_curves,
    refuse_diverging,
)
from bench_runner.verify.result import Verification
from bench_runner.verify.tolerances import compute_type

NOT_CHECKED = "The loss curve was not checked."
_SHARE_OF_TIME_LEFT = 0.4  # The workers must start, and the speed-up is still to be measured.
_SCALE_SEARCH_UPDATES = 40  # that may overflow at first. Later, one step in ten may.
_ON_NOISE = "The loss curve was checked on synthetic batches. For real ones, give data, verify.input or model.example."


class CurveCheck:
    """The baseline's runs are kept for the job's next rows, as long as those have the same baseline."""

    def __init__(self, factory: WorkerFactory, config: Config, row: Row) -> None:
        """`config` is the factory's, perhaps with a smaller batch. `row` has the check of a single step, if any."""
        assert config.verify.steps is not None
        self._factory = factory
        self._config = config
        self._row = row
        self._steps = config.verify.steps
        self._reference = reference_of(original_of(config))  # which has the first value's data too
        self._data_keys = set(data_variant_of(config, factory.benchmark))
        self._folder = self._baselines_folder()

    def run(self) -> Verification:
        try:
            baseline = self._baseline_run(most_s=self._time_for_a_run_s())
            self._steps = baseline.steps
            refuse_diverging(baseline)
            return self._compare_with(baseline)
        except CannotProve as obstacle:
            if self._config.verify.stage:  # A search's answer still has the check of single steps.
                return Verification("skipped", warnings=[f"{NOT_CHECKED} {obstacle}"])
            return Verification("skipped", problem=str(obstacle), status=Status.ERROR)

    def _compare_with(self, baseline: TrainingRun) -> Verification:
        run = self._train(self._config, "its loss curve", self._order() | {"weights": self._weights_of_setting()})
        skipped = run.overflowed
        if len(skipped) > _SCALE_SEARCH_UPDATES + self._steps // 10:
            return Verification("failed", problem=f"fp16 overflowed in {len(skipped)} updates of {self._steps} steps.")
        if len({step for step, _ in skipped if step}) > self._steps / 2:
            raise CannotProve(
                f"fp16's loss scale was still falling in most of {self._steps} steps. Raise verify.steps."
            )
        if skipped:
            baseline = self._baseline_run(skipped)

        rounding = self._rounding()
        # A variant's samples were compared already, and may be rounded differently.
        if self._data_keys and data_difference(run, baseline):
            rounding = rounding or "fp32"
        replicas = []
        if run.curves != baseline.curves:
            replicas = self._replicas(rounding, skipped)
        for replica in replicas:
            _refuse_other_batches(replica, baseline)
        if self._data_keys or not run.data:
            run = replace(run, data=baseline.data)
        if self._row.get("shared_weights") not in (None, 1):  # Other weights have other norms.
            baseline = replace(baseline, curves={LOSS: baseline.curves[LOSS]})
        verdict = judge_curves(run, baseline, replicas, rounding)

        source = self._source_of_batches()
        figures = Row(
            verified_steps=verdict.steps,
            curve_deviation=verdict.deviation,
            curve_spread=verdict.spread,
            curve_data=source,
            loss_curves=verdict.points(),
        )
        if verdict.problem:
            return Verification(
                "failed", figures, f"Over {verdict.steps} steps it trains another model: {verdict.problem}."
            )
        warnings = []
        if source == NOISE and not self._config.verify.stage:  # A search says so with its answer.
            warnings.append(_ON_NOISE)
        return Verification("passed", figures, warnings=warnings)

    def _time_for_a_run_s(self) -> float | None:
        """A search takes as many of the steps as it has time for. A sweep takes all, or refuses them at once."""
        left_s = self._factory.context.deadline.left_s
        if left_s is None:
            return None
        if self._config.verify.stage:
            return _SHARE_OF_TIME_LEFT * left_s / RUNS
        least_s = 2 * self._steps * (self._row.get("time_s") or 0)
        if least_s > left_s:
            raise CannotProve(
                f"verify.steps={self._steps} would take at least {units.seconds(least_s)}, and timeout_s leaves "
                f"{units.seconds(left_s)}. Lower verify.steps, or raise timeout_s."
            )
        return None

    def _rounding(self) -> str | None:
        """Returns the type whose rounding the setting changes, or None if it should change nothing."""
        config = self._config
        computes_in = compute_type(config, bool(self._row.get("has_tf32")))
        rounds_alike = computes_in == "fp32" and config.optimize == self._reference.optimize
        checkpointing = f"suite.{self._factory.benchmark}.checkpointing"
        # A search's baseline may have step settings too. They are then no variants, but the reference has none.
        changed_keys = {*variant_of(config, self._factory.benchmark), *step_settings(config.plain())}
        other_keys = changed_keys - {checkpointing, *self._data_keys}
        if rounds_alike and not other_keys and not self._factory.context.kind.is_accelerator:
            return None
        return computes_in  # A GPU chooses its kernels by their speed and by its free memory.

    def _may_redraw(self) -> bool:
        """Whether the setting may draw other random numbers than the baseline. For dropout, that was found out."""
        if self._row.get("randomness"):
            return self._row["randomness"] != "exactly"
        config = self._config
        is_accumulated = getattr(config.suite[self._factory.benchmark], "accumulate", None)
        has_other_tensors = config.precision.computes_in != "fp32" or config.optimize.channels_last or is_accumulated
        return bool(has_other_tensors) or self._row.get("verification") == "unstable"

    def _weights_of_setting(self) -> Literal["all", "fitting", "none"]:
        if self._config.model == self._reference.model:
            return "all"
        if shares_weights(self._config, self._factory.benchmark, self._row["weights"]):
            return "fitting"
        return "none"

    def _source_of_batches(self) -> str:
        config = self._config
        if config.data.is_real:
            return "data"
        if self._factory.reads_data:
            return NOISE
        if config.verify.input:
            return "verify.input"
        return EXAMPLE if config.model.has_real_example else NOISE

    def _replicas(self, rounding: str | None, to_skip: list[Update]) -> list[TrainingRun]:
        redraws = rounding is not None and self._may_redraw()
        count = REPLICAS if rounding else 1
        return [self._baseline_run(to_skip, number, JITTER[rounding], redraws) for number in range(1, count + 1)]

    def _baseline_run(
        self,
        to_skip: Sequence[Update] = (),
        replica: int = 0,
        jitter: float = 0.0,
        redraws: bool = False,
        most_s: float | None = None,
    ) -> TrainingRun:
        order = self._order() | {"to_skip": list(to_skip), "replica": replica, "jitter": jitter, "redraws": redraws}
        kept = self._folder / f"{_name_of(order)}.json"
        if kept.exists():
            return TrainingRun(**json.loads(kept.read_text("utf-8")))
        purpose = f"the baseline's replica {replica}" if replica else "the baseline's loss curve"
        try:
            run = self._train(self._reference, purpose, order | {"most_s": most_s})
        except WorkerFailed as failure:
            shutil.rmtree(self._folder)  # It may hold half a file of weights.
            if failure.status == Status.ERROR and not failure.cause:
                raise CannotProve(f"The baseline cannot train for verify.steps: {failure}") from failure
            raise
        if run.steps == self._steps:
            kept.write_text(json.dumps(asdict(run)), "utf-8")
        return run

    def _order(self) -> TrainingOrder:
        return TrainingOrder(
            steps=self._steps, most_s=None, replica=0, jitter=0.0, redraws=False, to_skip=[], weights="all"
        )

    def _train(self, config: Config, purpose: str, order: TrainingOrder) -> TrainingRun:
        factory = self._factory
        benchmark, config = _with_its_loader(factory.benchmark, config)
        build = factory.build | {"config": config.plain(), "benchmark": benchmark, "trial": "curves"}
        with factory.worker(purpose) as worker:
            return TrainingRun(**worker.call(Requests.train, build, str(self._folder), order))

    def _baselines_folder(self) -> Path:
        """Returns the folder of the baseline's weights and runs. A job keeps only one for a device."""
        config = self._reference
        context = self._factory.context
        code = context.unpacked and context.unpacked.top
        batches = (config.data.model_dump_json(), config.data_stamp, config.verify.input, config.input_seed)
        top = context.pool.scratch_dir / f"curves-{context.device}"
        folder = top / _name_of((signature(config.plain()), self._factory.benchmark, config.workdir, code, batches))
        if not folder.exists():
            shutil.rmtree(top, ignore_errors=True)
            folder.mkdir(parents=True)
        return folder


def _with_its_loader(benchmark: str, config: Config) -> tuple[str, Config]:
    """Returns the benchmark and the config that train on `data`, if that is real: `train` has no loader of its own."""
    options = config.suite[benchmark]
    # The prefetcher's thread would draw random numbers at the same time as the model.
    data = config.data.model_copy(update={"prefetcher": False})
    if config.data.is_real and not options.reads_data:
        benchmark = "pipeline"
        options = PipelineSpec.model_construct(**{name: getattr(options, name) for name in TrainSpec.model_fields})
        if data.drop_last is None:  # as `train` has batches of one size
            data = data.model_copy(update={"drop_last": True})
    alone = {"suite": {benchmark: options}, "data": data, "baseline": Baseline(), "variants": None}
    return benchmark, config.model_copy(update=alone)


def _refuse_other_batches(replica: TrainingRun, baseline: TrainingRun) -> None:
    difference = data_difference(replica, baseline)
    if difference:
        _, step = difference
        raise CannotProve(
            f"The data cannot be replayed: two runs from one seed got other batches in step {step}. Have it draw its "
            "random numbers from torch, numpy.random or random, or seed its own generator, and give it a fixed order."
        )


def _name_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
