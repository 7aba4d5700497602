"""Verifies and times an export from its folder, against the original model that the folder holds."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench_runner.config.baseline import original_of, without_step_settings
from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE, Setting
from bench_runner.core.columns import Figures
from bench_runner.protocol import ExportSide, Findings, OutputComparison, Requests, Trial
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.timing.pairing import measure_pairs
from bench_runner.timing.speedup import speedup_columns
from bench_runner.verify.checks.limits import INT8_TOLERANCE, limits_of
from bench_runner.verify.judging import Judgement
from bench_runner.verify.verification import TOLERANCES, judged, tolerance_of, type_on, widened_kinds

# A lossy setting's limits hold for many samples together. A few calls may lie this much further out.
_ROOM_FOR_FEW = 3


class ExportProof(ExitStack):
    """Its processes share one compile cache. That starts empty, as on a user's next machine."""

    def __init__(
        self, config: Config, benchmark: str, folder: Path, site: RunContext, is_variant: bool, has_tf32: bool
    ) -> None:
        """`config` is the one that was exported."""
        super().__init__()
        self.config, self.benchmark, self.folder, self.site = config, benchmark, folder, site
        self._is_lossy, self._is_variant = config.is_lossy(benchmark), is_variant
        self.may_differ = self._is_lossy and bool(config.precision.quantize or is_variant)  # by more than rounding
        self._has_tf32 = has_tf32
        self._sides: list[ExportSide] = []
        self._reference, self._baseline, self._export = map(self._subject, ("reference", "baseline", "export"))

    def use(self, samples: Path | None = None, real_input: str | None = None) -> None:
        """From now on, those samples or that file. With neither, the folder's own samples."""
        for side in self._sides:
            side["samples"], side["input"] = str(samples) if samples else None, real_input

    def verify(self, has_other_sizes: bool, usual_error: float | None = None) -> tuple[Figures, str | None]:
        """The figures, and what is wrong if anything is.

        Made-up samples say nothing of a lossy setting's limits. On them it must stay near `usual_error`.
        """
        tolerance = tolerance_of(self.config, self._has_tf32)
        if not self.may_differ:
            compared, problem = self._compare("claim", tolerance)
        elif usual_error is not None:
            compared, problem = self._compare("claim", _ROOM_FOR_FEW * max(usual_error, TOLERANCES["fp32"]), "usual")
        else:
            compared, problem = self._compare("claim", None, "usual" if self._is_variant else "awkward")
        usual = {name: one for name, one in compared["findings"].items() if one["kind"] != "awkward"}
        if self._is_lossy and usual_error is None:
            problem = problem or limits_of(self.config).shortfall(compared | {"findings": usual})
        if self.may_differ:
            tolerance = max(tolerance, _ROOM_FOR_FEW * max(one["error"] for one in usual.values()))
            far_off = (
                name for name, one in compared["findings"].items() if one["error"] > max(tolerance, INT8_TOLERANCE)
            )
            problem = problem or next((f"The {name} is far from eager fp32's." for name in far_off), None)
        if problem or not has_other_sizes:
            return compared["columns"], problem
        has_tracks = self.benchmark == "track" and not self.may_differ
        problem = self._compare("other sizes", tolerance, "awkward" if has_tracks else "usual")[1]
        return compared["columns"], problem and f"On inputs of other sizes: {problem}"

    def error_on_claim(self) -> float | None:
        return self._compare("claim", None, "usual")[0]["columns"].get("relative_error")

    def time(self) -> Figures:
        pairing = measure_pairs(self._baseline, self._export, self.config.timing)
        return speedup_columns(pairing) | {"time_s": pairing.time_s(1)}

    def problem_with_timing(self) -> str | None:
        with self._export.worker("whether its program takes the input") as worker:
            worker.call(Requests.prepare, self._export.build)
            return worker.call(Requests.finish)["problem"]

    def _subject(self, side: Any) -> WorkerFactory:
        """The export's process keeps PyTorch's own threads, as a user's would."""
        config = original_of(self.config).with_setting(REFERENCE if side == "reference" else Setting())
        config = without_step_settings(config).model_copy(
            update={"memory_limit": None, "workdir": str(self.site.pool.scratch_dir), "world_size": 1}
        )
        if side == "export":
            options = config.suite[self.benchmark].model_copy(update={"threads": None})
            config = config.model_copy(update={"threads": "auto", "suite": {self.benchmark: options}})
        own: ExportSide = {"folder": str(self.folder), "side": side, "calls": "claim", "samples": None, "input": None}
        self._sides.append(own)
        return self.enter_context(WorkerFactory(config, self.benchmark, self.site, own))

    def _compare(
        self, calls: Any, tolerance: float | None, trial: Trial = "awkward"
    ) -> tuple[OutputComparison, str | None]:
        """With no tolerance it judges nothing."""

        def ask(subject: WorkerFactory, request: Any, *arguments: Any) -> Any:
            build = subject.build | {"trial": trial}
            if self._is_lossy and calls == "claim":
                build["samples"] = "any"  # for the measures of the task
            build["export"] = build["export"] | {"calls": calls}
            with subject.worker(f"the {build['export']['side']}'s output for the {calls}") as worker:
                return worker.call(request, build, scratch, *arguments)

        def control(jitter_share: float, seed: int) -> Findings:
            return ask(self._reference, Requests.check, jitter_share, seed)["findings"]

        with tempfile.TemporaryDirectory(dir=self.site.pool.scratch_dir) as scratch:
            ask(self._reference, Requests.reference, type_on(self.config, self._has_tf32) != "fp32")
            compared: OutputComparison = ask(self._export, Requests.check)
            if tolerance is None:
                return compared, None
            found, widened = compared["findings"], widened_kinds(self.config, self.benchmark)
            judgement = judged(self.config, self.benchmark, self._has_tf32, found, control, tolerance, widened)
            return compared, _problem(judgement)


def _problem(judgement: Judgement) -> str | None:
    unstable = "The model differs from itself between two eager runs, so the export cannot be verified."
    return judgement.problem or (unstable if judgement.is_unstable else None)
