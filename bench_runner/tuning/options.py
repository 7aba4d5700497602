"""The options of the `tune` command, which the Python function shares."""

from dataclasses import dataclass, field

from bench_runner.tuning.limits import Limits


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    limits: Limits = field(default_factory=Limits)
    over: str | None = None
    step: int | None = None
    max_size: int | None = None
    max_error: float | None = None
    min_snr_db: float | None = None
    min_agreement: float | None = None
    max_wer: float | None = None
    budget_s: float | None = None
    out: str | None = None
    untrained: bool = False
    keep_samples: bool = False

    @property
    def size_key(self) -> str:
        return self.over or "batch_size"

    @property
    def asks_for_sizes(self) -> bool:
        return bool(self.over or self.step or self.max_size)

    @property
    def quality_overrides(self) -> list[str]:
        """The limits on quality, as overrides of the `verify` section."""
        limits = {
            "tolerance": self.max_error,
            "min_snr_db": self.min_snr_db,
            "min_agreement": self.min_agreement,
            "max_wer": self.max_wer,
        }
        return [f"verify.{name}={float(value)!r}" for name, value in limits.items() if value]

    @property
    def is_for_use(self) -> bool:
        """Whether the user wants a setting to run with, and not each setting's largest size."""
        return bool(self.budget_s or self.out or self.quality_overrides)

    def as_flags(self) -> list[str]:
        """Returns the options as they would be typed on the command line."""
        values = {
            "max-memory": self.limits.memory_bytes and f"{self.limits.memory_bytes:.0f}B",
            "max-latency": self.limits.latency_s and f"{self.limits.latency_s:.9f}s",
            "over": self.over,
            "step": self.step,
            "max-size": self.max_size,
            "max-error": self.max_error,
            "min-snr": self.min_snr_db and f"{self.min_snr_db:g}dB",
            "min-agreement": self.min_agreement and f"{100 * self.min_agreement:g}%",
            "max-wer": self.max_wer and f"{100 * self.max_wer:g}%",
            "budget": self.budget_s and f"{self.budget_s:.3f}s",
            "out": self.out,
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value]
        if self.untrained:
            flags.append("--untrained")
        if self.keep_samples:
            flags.append("--keep-samples")
        return flags
