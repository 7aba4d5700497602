"""Repeats an export's verification and paired timing on this machine."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_runner.config.planning.planner import plan_sweep
from bench_runner.config.validation import validate
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import has_tf32
from bench_runner.exporting.proof import ExportProof
from bench_runner.exporting.record import ExportRecord
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.run.workers.factory import RunContext
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline, WorkerFailed

LEAST_SHARE = 0.9  # of the claimed speed-up
_INPUT = "verify.input="
_EFFORT = ("timing", "timeout_s")


@dataclass(frozen=True)
class Checked:
    record: ExportRecord
    measured: Figures
    problem: str | None  # why the claim fails here
    input: str | None = None  # what it ran on, if not on the claim's own samples

    @property
    def is_unsure(self) -> bool:
        """It falls short, by no more than the noise."""
        return not self.problem and self.measured["speedup"] < LEAST_SHARE * self.record.measured["speedup"]


def effort_in(overrides: Sequence[str]) -> list[str]:
    return [line for line in overrides if line.partition("=")[0].lstrip("+").partition(".")[0] in _EFFORT]


def effort_of(overrides: Sequence[str], command: str) -> Tree:
    """A claim does not take over the timing of its run, which may have been a quick probe."""
    for line in overrides:
        if not effort_in([line]) and not line.lstrip("+").startswith("output_dir="):
            raise UsageError(f"{command} takes only timing.*, timeout_s and output_dir. For {line}, measure again.")
    plain = plan_sweep(overrides).experiments[0].plain
    return {key: plain[key] for key in _EFFORT}


def check(folder: Path, overrides: Sequence[str], listener: Listener) -> Checked:
    record = ExportRecord.load(folder := folder.expanduser().absolute())
    real_input = _real_input(record, overrides)
    overrides = [line for line in overrides if not line.startswith(_INPUT)]
    config = validate(record.config | effort_of(overrides, "check"))
    is_made_up = record.has_made_up_samples and not real_input
    measured: Figures = {}
    with signals_interrupt(), WorkerPool() as pool, tempfile.NamedTemporaryFile() as log:
        devices = Devices(pool)
        try:
            device = devices.resolve(config.device)
            measured |= devices.describe(device)
            site = RunContext(pool, device, Path(log.name), Deadline(config.timeout_s))
            with (
                devices.reserved([device], listener.note),
                ExportProof(
                    config, record.benchmark, folder, site, bool(record.measured["variant"]), has_tf32(measured)
                ) as proof,
            ):
                listener.note("Verifying it.")
                proof.use(real_input=real_input)
                quality, problem = proof.verify(record.has_other_sizes, record.made_up_error if is_made_up else None)
                if not problem and (real_input or is_made_up) and (obstacle := proof.problem_with_timing()):
                    raise UsageError(f"{obstacle} Give input like the measured one, with {_INPUT}FILE.")
                measured |= quality
                if not problem:
                    listener.note("Timing it against the original.")
                    measured |= proof.time()
        except (WorkerFailed, UsageError) as failure:
            if measured.get("device") and isinstance(failure, UsageError):
                raise
            problem = f"It does not run here. {failure}"
    ran_on = "made-up input" if is_made_up else real_input and Path(real_input).name
    return Checked(record, measured, problem or _shortfall(record.measured, measured), ran_on)


def _real_input(record: ExportRecord, overrides: Sequence[str]) -> str | None:
    typed = [line.removeprefix(_INPUT).strip("'\"") for line in overrides if line.startswith(_INPUT)]
    if not typed:
        return None
    if not record.reads_files:
        raise UsageError("This export is checked on the samples that it holds. For other input, export it again.")
    if not (path := Path(typed[-1]).expanduser().absolute()).exists():
        raise UsageError(f"verify.input: {path} does not exist.")
    return str(path)


def _shortfall(claimed: Figures, found: Figures) -> str | None:
    """Either measurement's interval may excuse a gap, but not both together."""
    claim, speedup = claimed["speedup"], found["speedup"]
    is_short = (found["speedup_high"] or speedup) < LEAST_SHARE * claim
    if is_short or speedup < LEAST_SHARE * (claimed["speedup_low"] or claim):
        return f"It is {speedup:.2f}x as fast as the original here, and the claim is {claim:.2f}x."
    if claimed["verdict"] == "faster" and found["verdict"] == "slower":
        return "It is slower than the original here."
    return None
