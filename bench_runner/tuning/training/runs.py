"""Runs a training script for some steps: as it is, as a replica of itself, or through run.py with a setting."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench_runner.portable.train_setting import TrainSetting, TrainTarget
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.failures import ScriptError
from bench_runner.scripts.running import Ending, RunOptions, run_script
from bench_runner.tuning.training.facts import TrainingFacts
from bench_runner.tuning.training.folder import write_setting
from bench_runner.verify.curves.curves import TrainingRun

LEAST_STEPS = 6
_AGENT = "bench_runner.tuning.training.inside.agent:TrainingAgent"
_SEED = 0  # for a script that sets none
_STARTUP_LIMIT_S = 900


@dataclass(frozen=True, kw_only=True)
class Replica:
    """How a run of the baseline differs from the first."""

    jitter: float = 0.0
    seed: int = 0
    redraws: bool = False


@dataclass(frozen=True, kw_only=True)
class TimedTraining:
    training: TrainingRun  # the first rank's curves, with each rank's data
    ends_s: list[float]  # of the steps, from the launch
    wall_s: float
    updates_s: list[float] = field(default_factory=list)  # in the optimizers by the end of each step, on the host
    has_finished: bool = False
    compiling_steps: list[int] = field(default_factory=list)
    peak_memory_bytes: int = 0  # of the largest rank
    ranks: int = 1
    facts: TrainingFacts = field(default_factory=TrainingFacts)
    left_out: list[str] = field(default_factory=list)  # a sentence for each change that run.py did not make

    @property
    def steps(self) -> int:
        return len(self.ends_s)


class _OnlyNotes(Listener):
    """The search says what each run is for, which tells more than its command."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def note(self, text: str) -> None:
        self._listener.note(text)


class ScriptRunner:
    """Each method raises ScriptError if the script fails. `seconds` counts from its first call of a module."""

    def __init__(self, command: ScriptCommand, scratch: Path, listener: Listener) -> None:
        self._command = command
        self._scratch = scratch
        self._listener = _OnlyNotes(listener)

    def baseline(self, steps: int, seconds: float, least_s: float, most_s: float) -> TimedTraining:
        """Makes the first run, which all others are compared with. It trains for between `least_s` and `most_s`."""
        run = self._run(self._command, steps, seconds, least_s=least_s, most_s=most_s, records_draws=True)
        if run.steps < LEAST_STEPS:
            raise ScriptError(_too_few_steps(self._command, run))
        return run

    def replica(self, replica: Replica, steps: int, seconds: float) -> TimedTraining:
        draws = str(self._scratch) if replica.redraws else None
        return self._run(self._command, steps, seconds, jitter=replica.jitter, seed=replica.seed, draws=draws)

    def tuned(self, setting: TrainSetting, target: TrainTarget, steps: int, seconds: float) -> TimedTraining:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            return self._run(self._command.through(write_setting(Path(folder), setting, target)), steps, seconds)

    def _run(self, command: ScriptCommand, steps: int, seconds: float, **options: Any) -> TimedTraining:
        defaults = {"jitter": 0.0, "seed": 0, "draws": None, "records_draws": False, "least_s": 0.0, "most_s": seconds}
        run_options = RunOptions(
            agent=_AGENT,
            agent_options=defaults | options | {"steps": steps, "least_steps": LEAST_STEPS},
            seconds=seconds,
            startup_limit_s=_STARTUP_LIMIT_S,
            seed=_SEED,
        )
        with run_script(command, run_options, self._listener) as run:
            for file in run.folder.glob("draws-*"):
                shutil.copy(file, self._scratch)
        ranks = sorted(run.results, key=lambda result: (not result["ends_s"], result["rank"]))
        if not ranks:
            raise ScriptError(f"{self._command} was stopped before it could report.")
        first, *others = ranks
        others = [other for other in others if other["ends_s"]]
        # The rank that stops the others may be a step ahead.
        taken = min(len(result["run"]["curves"].get("loss", ())) for result in (first, *others))
        training = TrainingRun(**first["run"])
        for other in others:
            training.data |= {f"{name} on rank {other['rank']}": data for name, data in other["run"]["data"].items()}
        return TimedTraining(
            training=training.first(taken),
            ends_s=first["ends_s"][:taken],
            wall_s=run.wall_s,
            updates_s=first["updates_s"],
            has_finished=run.ending is Ending.FINISHED,
            compiling_steps=first["compiling_steps"],
            peak_memory_bytes=max(result["peak_memory_bytes"] for result in ranks),
            ranks=1 + len(others),
            facts=TrainingFacts.from_json(first["facts"]),
            left_out=first["left_out"],
        )


def _too_few_steps(command: ScriptCommand, run: TimedTraining) -> str:
    if run.steps and run.has_finished:
        return f"{command} ends after {run.steps} training steps, and tune needs {LEAST_STEPS}. Let it train longer."
    if run.steps:
        return (
            f"{command} took only {run.steps} training steps in its time, and tune needs {LEAST_STEPS}. Raise --budget."
        )
    more_time = "" if run.has_finished else " If it trains only later, or its steps are long, raise --budget."
    return (
        f"No training step of {command} was found. A step is a call of backward() and, if the script has an "
        f"optimizer, a call of its step(), both outside torch.compile.{more_time}"
    )
