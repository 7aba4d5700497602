"""Verifies and times an export from its folder, against the original model that the folder holds."""

import math
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench_runner.backends.routing.limits import error_limit
from bench_runner.config.baseline import original_of, without_step_settings
from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE, Setting
from bench_runner.core.columns import Figures
from bench_runner.exporting.observations import OTHER_SIZE, SYNTHETIC, Observations
from bench_runner.protocol import ExportSide, Findings, OutputComparison, SideName, Trial
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.timing.generation import token_columns
from bench_runner.timing.pairing import measure_pairs
from bench_runner.timing.speedup import speedup_columns
from bench_runner.verify.checks.limits import INT8_TOLERANCE, TaskLimits, limits_of
from bench_runner.verify.driver import Driver, Side
from bench_runner.verify.texts import text_problem
from bench_runner.verify.tolerances import TOLERANCES, compute_type, tolerance_of

# A lossy setting's limits hold for many samples together. A few calls may lie this much further out.
_ROOM_FOR_FEW = 3
_ON_WORDS = ("text_agreement", "word_error", "verified_texts", "verified_words")
_UNSTABLE = "The model differs from itself between two eager runs, so the export cannot be verified."


@dataclass(frozen=True)
class Proven:
    """What verifying a folder found."""

    columns: Figures
    problem: str | None
    observations: Observations
    synthetic_error: float | None  # on the folder's own samples, if they were run after others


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
        self._generates = config.suite[benchmark].generates
        self.is_exact = compute_type(config, has_tf32) == "fp32" and not is_variant
        if self._generates:
            self.may_differ = bool(config.precision.quantize or (config.verify.max_wer and not self.is_exact))
        scratch = self.enter_context(tempfile.TemporaryDirectory(dir=context.pool.scratch_dir))
        self._notes = Path(scratch, "observations.json")
        self._sides: list[ExportSide] = []
        self._reference = self._open_side("reference")
        self._baseline = self._open_side("baseline")
        self._export = self._open_side("export")

    def use(self, samples: Path | None = None, real_input: str | None = None) -> None:
        """Has all sides run on those samples or that file from now on. With neither, on the folder's own samples."""
        for side in self._sides:
            side["samples"] = str(samples) if samples else None
            side["input"] = real_input

    def verify(
        self, usual_error: float | None = None, adds_own_samples: bool = False, judges_words: bool = True
    ) -> Proven:
        """Compares the export with the reference, once for all calls and all ways to call it.

        Synthetic samples say nothing of a lossy setting's limits. On them it must stay near `usual_error`, which
        `adds_own_samples` measures while other samples are in use.
        """
        trial: Trial = "awkward"
        if self.may_differ and (usual_error is not None or self._is_variant or self._benchmark == "track"):
            trial = "usual"
        if self._generates:
            trial = "usual"
        with tempfile.TemporaryDirectory(dir=self._context.pool.scratch_dir) as folder:
            driver = Driver(
                config=self._config,
                benchmark=self._benchmark,
                has_tf32=self._has_tf32,
                reference=self._verified(self._reference, adds_own_samples),
                candidate=self._verified(self._export, adds_own_samples),
                folder=folder,
            )
            compared = driver.compare(trial)
            observations = Observations()
            if self._notes.exists():  # Training has no other ways.
                observations = Observations.load(self._notes)
            synthetic = _on_calls(SYNTHETIC, compared["findings"])
            compared["findings"] = {
                name: found for name, found in compared["findings"].items() if name not in synthetic
            }
            problem = self._problem(driver, compared, trial, usual_error)
        if not judges_words:
            compared["columns"] = {name: x for name, x in compared["columns"].items() if name not in _ON_WORDS}
        problem = problem or text_problem(compared["columns"], self._config)
        problem = problem or self._problem_in_ranges(observations, compared["findings"])
        if problem:
            raised = [f"It raises: {text}" for name, text in observations.failures.items() if name in problem]
            problem = " ".join([problem, *raised])
        errors = [finding["error"] for finding in synthetic.values() if not finding["obstacle"]]
        return Proven(
            columns=compared["columns"] | observations.columns,
            problem=problem or self._problem_of_other_ways(observations, compared["findings"]),
            observations=observations,
            synthetic_error=max(errors, default=None),
        )

    def time(self) -> Figures:
        """Returns the export's time, and its speed-up over the baseline. `verify` must have run."""
        pairing = measure_pairs(self._baseline, self._export, self._config.timing)
        figures: Figures = {**speedup_columns(pairing), "time_s": pairing.time_s(1)}
        call_times = pairing.call_times(1)
        if self._generates and call_times:
            observations = Observations.load(self._notes)
            figures |= token_columns(observations.generated, call_times, observations.columns["first_token_s"])
            figures["realtime_factor"] = observations.audio_s and observations.audio_s / figures["time_s"]
        return figures

    def _problem(
        self, driver: Driver, compared: OutputComparison, trial: Trial, usual_error: float | None
    ) -> str | None:
        """Returns what is wrong with the results of `load()`, if anything is."""

        def beyond(tolerance: float, findings: Findings) -> str | None:
            judgement = driver.judge(findings, trial, tolerance)
            if judgement.is_unstable:
                return _UNSTABLE
            return judgement.problem

        findings = compared["findings"]
        usual = {name: finding for name, finding in findings.items() if finding["kind"] != "awkward"}
        tolerance = tolerance_of(self._config, self._has_tf32)
        problem = None
        if not self.may_differ:
            problem = beyond(tolerance, findings)
        elif usual_error is not None:
            limit = _ROOM_FOR_FEW * max(usual_error, TOLERANCES["fp32"])
            problem = beyond(min(limit, usual_error + INT8_TOLERANCE), usual)  # so that a wrong result never passes
        elif self._generates:  # The words decide, and only a typed tolerance holds for the logits.
            problem = TaskLimits(tolerance=self._config.verify.tolerance or math.inf).missed_by_numbers(usual)
        if self._generates:
            return problem
        if self._is_lossy and usual_error is None:
            problem = problem or limits_of(self._config).shortfall(compared | {"findings": usual})
        if not self.may_differ:
            return problem
        tolerance = max(tolerance, _ROOM_FOR_FEW * _largest_error(usual))
        problem = problem or _first_far_off(findings, max(tolerance, INT8_TOLERANCE))
        return problem or beyond(tolerance, _on_calls(OTHER_SIZE, findings))

    def _problem_in_ranges(self, observations: Observations, findings: Findings) -> str | None:
        """Holds the edges to the limit that the ranges were narrowed by. Their calls are no real input."""
        limit = error_limit(compute_type(self._config, self._has_tf32), _largest_error(findings))
        for name, error in observations.range_errors.items():
            if error > limit:
                return f"At {name}, the output differs from the original's by {error:.2g}, and {limit:.2g} may."
        return None

    def _problem_of_other_ways(self, observations: Observations, findings: Findings) -> str | None:
        """Each way runs the program of `load()`, so it may differ from that by no more than that does from eager."""
        limit = tolerance_of(self._config, self._has_tf32)
        if self._config.precision.quantize:
            limit = TOLERANCES["fp32"]
        limit = max(limit, _ROOM_FOR_FEW * _largest_error(findings))
        for way, error in observations.errors.items():
            if error > limit:
                return f"Through {way}, the output differs from that of load() by {error:.2g}, and {limit:.2g} may."
        return None

    def _verified(self, factory: WorkerFactory, adds_own_samples: bool) -> Side:
        build = factory.build
        build["export"] = build["export"] | {"adds_own_samples": adds_own_samples}
        if self._is_lossy:
            build["samples"] = "any"  # for the measures of the task
        return Side(factory, build, label=f"the output of the {build['export']['side']}")

    def _open_side(self, name: SideName) -> WorkerFactory:
        """Returns the factory of one side. Its config has no setting of the export's, which the folder must apply."""
        setting = REFERENCE if name == "reference" else Setting()
        config = original_of(self._config).with_setting(setting)
        config = without_step_settings(config).model_copy(
            update={"memory_limit": None, "workdir": str(self._context.pool.scratch_dir), "world_size": 1}
        )
        options = config.suite[self._benchmark]
        if options.replays_calls:
            # With a stage, a long mix is timed on a stratified part of its calls, within the budget. The export keeps
            # the baseline's threads, since the user's own code runs in its process too.
            config = config.model_copy(update={"verify": config.verify.model_copy(update={"stage": "confirm"})})
        elif name == "export":  # Its process keeps PyTorch's own threads, as a user's would.
            options = options.model_copy(update={"threads": None})
            config = config.model_copy(update={"threads": "auto", "suite": {self._benchmark: options}})
        side = ExportSide(folder=str(self._folder), side=name, samples=None, input=None, notes=str(self._notes))
        self._sides.append(side)
        return self.enter_context(WorkerFactory(config, self._benchmark, self._context, side))


def _on_calls(beginning: str, findings: Findings) -> Findings:
    """Returns the findings on the further calls whose names begin so."""
    return {
        name: found for name, found in findings.items() if found["kind"] == "awkward" and f" for {beginning}" in name
    }


def _largest_error(findings: Findings) -> float:
    """Returns that of the outputs over all of the claim's calls."""
    errors = [finding["error"] for finding in findings.values() if finding["kind"] not in ("awkward", "call")]
    return max(errors, default=0.0)


def _first_far_off(findings: Findings, limit: float) -> str | None:
    for name, finding in findings.items():
        if finding["error"] > limit and finding["kind"] != "call":
            return f"The {name} is far from eager fp32's."
    return None
