"""Repeats an export's verification and paired timing on this machine."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from bench_runner.config.config import Config
from bench_runner.config.validation import validate
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.devices.spec import has_tf32
from bench_runner.exporting import layout
from bench_runner.exporting.effort import Effort
from bench_runner.exporting.observations import APPLY, NUMPY, PIPELINE_BEAMS
from bench_runner.exporting.preparation import preparation_share, with_preparation
from bench_runner.exporting.proof import ExportProof, Proven
from bench_runner.exporting.record import ExportRecord
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.run.workers.factory import RunContext
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.verify.texts import text_problem

LEAST_SHARE = 0.9  # of the claimed speed-up
_INPUT = "verify.input="


@dataclass(frozen=True)
class CheckResult:
    """An export's claim, beside what was measured here."""

    record: ExportRecord
    measured: Figures
    problem: str | None  # why the claim fails here
    input_file: str | None = None  # the user's, if it ran on one

    @property
    def is_on_synthetic_input(self) -> bool:
        return self.record.has_made_up_samples and not self.input_file

    @property
    def input(self) -> str | None:
        """What it ran on, in words, if not on the claim's own samples."""
        if self.input_file:
            return Path(self.input_file).name
        if self.is_on_synthetic_input:
            return "made-up input"
        return None

    @property
    def is_unsure(self) -> bool:
        """Whether the speed-up falls short, but by no more than the noise."""
        return not self.problem and self.measured["speedup"] < LEAST_SHARE * self.record.measured["speedup"]


def check(folder: Path, overrides: Sequence[str], listener: Listener) -> CheckResult:
    """Verifies and times the export in that folder. `overrides` may set the effort, and `verify.input`."""
    folder = folder.expanduser().absolute()
    record = ExportRecord.load(folder)
    input_file = _input_file(record, overrides)
    effort = Effort.from_overrides([line for line in overrides if not line.startswith(_INPUT)], "check")
    config = validate(record.config | effort.as_sections())
    measured: Figures = {}
    with signals_interrupt(), WorkerPool(_libraries_of(folder)) as pool, tempfile.NamedTemporaryFile() as log:
        devices = Devices(pool)
        try:
            device = devices.resolve(config.device)
            measured |= devices.describe(device)
            context = RunContext(
                pool, device, Path(log.name), Deadline(config.timeout_s), report=listener.benchmark_advanced
            )
            is_variant = bool(record.measured["variant"])
            with (
                devices.reserved([device], listener.note),
                ExportProof(config, record.benchmark, folder, context, is_variant, has_tf32(measured)) as proof,
            ):
                listener.note("Verifying it.")
                quality, problem = _verify(proof, record, config, input_file)
                measured |= quality
                if not problem:
                    listener.note("Timing it against the original.")
                    measured |= with_preparation(proof.time(), preparation_share(record.measured))
        except (WorkerFailed, UsageError) as failure:
            # Before the device is known, a UsageError means that this machine lacks it.
            if measured.get("device") and isinstance(failure, UsageError):
                raise
            problem = f"It does not run here. {failure}"
    return CheckResult(record, measured, problem or _shortfall(record.measured, measured), input_file)


def _verify(
    proof: ExportProof, record: ExportRecord, config: Config, input_file: str | None
) -> tuple[Figures, str | None]:
    """Returns the figures of the output, and what is wrong with it. Raises for input that cannot be timed."""
    proof.use(real_input=input_file)
    usual_error = None
    judges_words = True
    if record.has_made_up_samples and not input_file:
        usual_error = record.made_up_error
        # On noise the scores lie close together, so that only the same computation gives the same words.
        judges_words = proof.is_exact and not (record.generation and record.generation["approximated"])
    proven = proof.verify(usual_error, judges_words=judges_words)
    if proven.problem:
        return proven.columns, proven.problem
    if (input_file or record.has_made_up_samples) and not (
        proven.observations.takes_input or record.benchmark == "replay"
    ):
        raise UsageError(
            "The export hands this input to the original model, so its speed-up cannot be measured on it. "
            f"Give input like the measured one, with {_INPUT}FILE."
        )
    if record.generation:
        return proven.columns, _problem_of_generation(proven, config)
    for way, is_claimed in ((APPLY, record.applies), (NUMPY, record.has_numpy_form)):
        if is_claimed and way in proven.observations.obstacles:
            return proven.columns, f"It does not run through {way}. {proven.observations.obstacles[way]}"
    return proven.columns, None


def _problem_of_generation(proven: Proven, config: Config) -> str | None:
    facts = proven.observations.generation
    if facts is None:
        return f"Each call goes to the model's own code. {'. '.join(proven.columns['fallback_reasons'])}."
    problem = facts["beams"] and text_problem(facts["beams"]["columns"], config)
    if problem:
        return f"With a pipeline's {PIPELINE_BEAMS} beams, {problem}"
    return None


def _libraries_of(folder: Path) -> list[str]:
    """Returns the modules to import once for all workers."""
    requirements = folder / layout.REQUIREMENTS
    if requirements.is_file() and "transformers==" in requirements.read_text() and find_spec("transformers"):
        return list(HfModel.needs)
    return []


def _input_file(record: ExportRecord, overrides: Sequence[str]) -> str | None:
    """Returns the absolute path of the typed `verify.input`, if there is one."""
    typed = [line.removeprefix(_INPUT).strip("'\"") for line in overrides if line.startswith(_INPUT)]
    if not typed:
        return None
    if not record.reads_files:
        raise UsageError("This export is checked on the samples that it holds. For other input, export it again.")
    path = Path(typed[-1]).expanduser().absolute()
    if not path.exists():
        raise UsageError(f"verify.input: {path} does not exist.")
    return str(path)


def _shortfall(claimed: Figures, measured: Figures) -> str | None:
    """Returns how the speed falls short of the claim. Either interval may excuse a gap, but not both together."""
    claim = claimed["speedup"]
    speedup = measured["speedup"]
    is_best_case_short = (measured["speedup_high"] or speedup) < LEAST_SHARE * claim
    is_short_of_lowest_claim = speedup < LEAST_SHARE * (claimed["speedup_low"] or claim)
    if is_best_case_short or is_short_of_lowest_claim:
        return f"It is {speedup:.2f}x as fast as the original here, and the claim is {claim:.2f}x."
    if claimed["verdict"] == "faster" and measured["verdict"] == "slower":
        return "It is slower than the original here."
    return None
