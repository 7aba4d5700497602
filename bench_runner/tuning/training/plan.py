"""Plans `tune` on a script that trains."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.scripts.command import ScriptCommand
from bench_runner.tuning.options import TuneOptions

_CHOICES = {
    "precision": ("fp32", "tf32", "amp_bf16", "amp_fp16"),
    "optimize": ("default", "channels_last", "compile", "compile_regional"),
}
_KEYS = (*_CHOICES, "threads", "verify.steps", "suite", "device", "name", "output_dir", "launcher", "hydra")
_FLAGS = ("--max-memory", "--budget", "--out", "--untrained")


@dataclass(frozen=True, kw_only=True)
class TrainingLimits:
    """What the user has typed. None leaves a choice to the search."""

    precisions: list[str] | None = None
    modes: list[str] | None = None
    threads: list[int] | None = None
    steps: int | None = None  # over which the curve must hold
    memory_bytes: int | None = None
    budget_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """It travels to a job as JSON."""

    command: ScriptCommand
    experiment: Experiment  # which is never measured. It holds the store and the launcher.
    limits: TrainingLimits
    out: str | None

    @property
    def config(self) -> Config:
        return self.experiment.config

    def as_json(self) -> Tree:
        return asdict(self) | {"command": {"words": self.command.words, "folder": str(self.command.folder)}}

    @classmethod
    def from_json(cls, stored: Tree) -> Self:
        return cls(
            command=ScriptCommand(tuple(stored["command"]["words"]), Path(stored["command"]["folder"])),
            experiment=Experiment(**stored["experiment"]),
            limits=TrainingLimits(**stored["limits"]),
            out=stored["out"],
        )


def asks_for_training(overrides: Sequence[str]) -> bool:
    """Returns whether the command says that its script trains, so that no run has to find that out."""
    values = _values_by_key(overrides)
    return "verify.steps" in values or values.get("suite") == ["train"]


def plan_training(
    composer: Composer, overrides: Sequence[str], options: TuneOptions, command: ScriptCommand, spent_s: float = 0.0
) -> TrainingPlan:
    """Raises UsageError for a key or a flag that means nothing to a training script."""
    values = _values_by_key(overrides)
    for key, typed in values.items():
        if not tree.is_under(key, _KEYS) or key.startswith(("suite.", "precision.", "optimize.")):
            raise UsageError(
                f"The script trains, and its own code decides {key}. "
                "Drop that. Its search takes precision, optimize, threads and verify.steps."
            )
        allowed = (_CHOICES | {"suite": ("train",)}).get(key, typed)
        for value in typed:
            if value not in allowed:
                raise UsageError(f"{key}={value} cannot be applied to a training script. Use {', '.join(allowed)}.")
    for flag in options.as_flags():
        name = flag.partition("=")[0]
        if name not in _FLAGS:
            raise UsageError(
                f"The script trains, so its batch stays as it is, and its loss curve is judged. Drop {name}."
            )
    lines = ["model=resnet18", "suite=train", *overrides]
    experiments = Planner(composer, lines, multirun=True).plan().experiments
    counts = [experiment.config.threads for experiment in experiments]
    limits = TrainingLimits(
        precisions=values.get("precision"),
        modes=values.get("optimize"),
        threads=[count for count in counts if isinstance(count, int)] or None,
        steps=experiments[0].config.verify.steps,
        memory_bytes=options.limits.memory_bytes,
        budget_s=options.budget_s and max(1.0, options.budget_s - spent_s),
    )
    return TrainingPlan(command=command, experiment=experiments[0], limits=limits, out=options.out)


def _values_by_key(overrides: Sequence[str]) -> dict[str, list[str]]:
    pairs = (line.lstrip("+~").partition("=") for line in overrides)
    return {key: [value.strip() for value in text.split(",")] for key, _, text in pairs}
