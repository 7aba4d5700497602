"""What `tune` found for a training script."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from bench_runner.portable.train_setting import TrainSetting, TrainTarget
from bench_runner.tuning.training.facts import TrainingFacts
from bench_runner.tuning.training.speed import TrainingClaim
from bench_runner.verify.curves.judging import CurveVerdict


class Outcome(StrEnum):
    KEPT = "kept"
    NO_GAIN = "no gain"
    TOO_LARGE = "too large"
    OTHER_DATA = "other data"
    OTHER_CURVE = "other curve"
    FAILS = "fails"
    NO_TIME = "no time"


@dataclass(frozen=True, kw_only=True)
class Trial:
    setting: TrainSetting
    change: str  # from the setting that led at the time
    outcome: Outcome
    speedup: float | None = None  # over that setting, in a short run
    peak_memory_bytes: int | None = None
    reason: str = ""


@dataclass(kw_only=True)
class TrainingResult:
    facts: TrainingFacts
    target: TrainTarget
    baseline_steps_per_s: float
    setting: TrainSetting = field(default_factory=TrainSetting)  # which changes nothing unless it has a claim
    claim: TrainingClaim | None = None
    curve: CurveVerdict | None = None
    refused_curves: list[tuple[TrainSetting, CurveVerdict]] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str | None = None  # why there is no answer within the limits
    runs: int = 0
    elapsed_s: float = 0.0
    folder: Path | None = None  # of the export
