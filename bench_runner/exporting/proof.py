"""Verifies and times an export from its folder, against the original model that the folder holds."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from bench_runner.config.baseline import original_of, without_step_settings
from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE, Setting
from bench_runner.core.columns import Figures
from bench_runner.protocol import ExportSide, Findings, OutputComparison, Requests, SideName, Trial
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.timing.pairing import measure_pairs
from bench_runner.timing.speedup import speedup_columns
from bench_runner.verify.checks.limits import INT8_TOLERANCE, limits_of
from bench_runner.verify.driver import Driver, Side
from bench_runner.verify.tolerances import TOLERANCES, tolerance_of

Calls = Literal["claim", "other sizes"]

# A lossy setting's limits hold for many samples together. A few calls may lie this much further out.
_ROOM_FOR_FEW = 3
_UNSTABLE = "The model differs from itself between two eager runs, so the export cannot be verified."


class ExportProof(ExitStack):
    """Runs the three sides of an export's folder: the export, its reference and its baseline.

    The processes of a side share one compile cache. That starts empty, as on a user's next machine.
    """

    def __init__(
        self, config: Config, benchmark: str, folder: Path, context: RunContext, is_variant: bool, has_tf32: bool
    ) -> None:
        """`config` is the one that was exported."""
        super().__init__()
        self._config = config
        self._benchmark = benchmark
        self._folder = folder
        self._context = context
        self._is_variant = is_variant
        self._has_tf32 = has_tf32
        self._is_lossy = config.is_lossy(benchmark)
        self.may_differ = self._is_lossy and bool(config.precision.quantize or is_variant)  # by more than rounding
        self._sides: list[ExportSide] = []
        self._reference = self._open_side("reference")
        self._baseline = self._open_side("baseline")
        self._export = self._open_side("export")

    def use(self, samples: Path | None = None, real_input: str | None = None) -> None:
        """Has all sides run on those samples or that file from now on. With neither, on the folder's own samples."""
        for side in self._sides:
            side["samples"] = str(samples) if samples else None
            side["input"] = real_input

    def verify(self, has_other_sizes: bool, usual_error: float | None = None) -> tuple[Figures, str | None]:
        """Returns the figures of the check, and what is wrong if anything is.

        Synthetic samples say nothing of a lossy setting's limits. On them it must stay near `usual_error`.
        """
        tolerance = tolerance_of(self._config, self._has_tf32)
        if not self.may_differ:
            compared, problem = self._compare("claim", "awkward", tolerance)
        elif usual_error is not None:
            compared, problem = self._compare("claim", "usual", _ROOM_FOR_FEW * max(usual_error, TOLERANCES["fp32"]))
        elif self._is_variant:
            compared, problem = self._compare("claim", "usual", tolerance=None)
        else:
            compared, problem = self._compare("claim", "awkward", tolerance=None)

        findings = compared["findings"]
        usual = {name: finding for name, finding in findings.items() if finding["kind"] != "awkward"}
        if self._is_lossy and usual_error is None:
            problem = problem or limits_of(self._config).shortfall(compared | {"findings": usual})
        if self.may_differ:
            tolerance = max(tolerance, _ROOM_FOR_FEW * max(finding["error"] for finding in usual.values()))
            problem = problem or _first_far_off(findings, max(tolerance, INT8_TOLERANCE))
        if has_other_sizes and not problem:
            problem = self._problem_on_other_sizes(tolerance)
        return compared["columns"], problem

    def error_on_claim(self) -> float | None:
        """Returns the export's relative error on the calls that its claim is about."""
        compared, _ = self._compare("claim", "usual", tolerance=None)
        return compared["columns"].get("relative_error")

    def time(self) -> Figures:
        """Returns the export's time, and its speed-up over the baseline."""
        pairing = measure_pairs(self._baseline, self._export, self._config.timing)
        return {**speedup_columns(pairing), "time_s": pairing.time_s(1)}

    def problem_with_timing(self) -> str | None:
        """Returns why the export cannot be timed on the input in use, if it cannot."""
        with self._export.worker("whether its program takes the input") as worker:
            worker.call(Requests.prepare, self._export.build)
            return worker.call(Requests.finish)["problem"]

    def _problem_on_other_sizes(self, tolerance: float) -> str | None:
        trial: Trial = "usual"
        if self._benchmark == "track" and not self.may_differ:
            trial = "awkward"
        _, problem = self._compare("other sizes", trial, tolerance)
        if problem:
            return f"On inputs of other sizes: {problem}"
        return None

    def _compare(self, calls: Calls, trial: Trial, tolerance: float | None) -> tuple[OutputComparison, str | None]:
        """Compares the export with the reference on those calls. With no tolerance it judges nothing."""
        with tempfile.TemporaryDirectory(dir=self._context.pool.scratch_dir) as folder:
            driver = Driver(
                config=self._config,
                benchmark=self._benchmark,
                has_tf32=self._has_tf32,
                reference=self._making_calls(self._reference, calls),
                candidate=self._making_calls(self._export, calls),
                folder=folder,
            )
            compared = driver.compare(trial)
            if tolerance is None:
                return compared, None
            judgement = driver.judge(compared["findings"], trial, tolerance)
        if judgement.is_unstable:
            return compared, _UNSTABLE
        return compared, judgement.problem

    def _making_calls(self, factory: WorkerFactory, calls: Calls) -> Side:
        build = factory.build
        build["export"] = build["export"] | {"calls": calls}
        if self._is_lossy and calls == "claim":
            build["samples"] = "any"  # for the measures of the task
        return Side(factory, build, label=f"the {build['export']['side']}'s output for the {calls}")

    def _open_side(self, name: SideName) -> WorkerFactory:
        """Returns the factory of one side. Its config has no setting of the export's, which the folder must apply."""
        setting = REFERENCE if name == "reference" else Setting()
        config = original_of(self._config).with_setting(setting)
        config = without_step_settings(config).model_copy(
            update={"memory_limit": None, "workdir": str(self._context.pool.scratch_dir), "world_size": 1}
        )
        if name == "export":  # Its process keeps PyTorch's own threads, as a user's would.
            options = config.suite[self._benchmark].model_copy(update={"threads": None})
            config = config.model_copy(update={"threads": "auto", "suite": {self._benchmark: options}})
        side = ExportSide(folder=str(self._folder), side=name, calls="claim", samples=None, input=None)
        self._sides.append(side)
        return self.enter_context(WorkerFactory(config, self._benchmark, self._context, side))


def _first_far_off(findings: Findings, limit: float) -> str | None:
    for name, finding in findings.items():
        if finding["error"] > limit:
            return f"The {name} is far from eager fp32's."
    return None
