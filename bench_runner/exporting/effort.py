"""How carefully an export's claim is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.config.config import Timing
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_SECTIONS = ("timing", "timeout_s")


@dataclass(frozen=True)
class Effort:
    """The timing and the time limit of a claim. They are not its run's, which may have been a quick probe."""

    timing: Timing
    timeout_s: float | None

    @classmethod
    def from_overrides(cls, overrides: Sequence[str], command: str) -> "Effort":
        """Returns conf/'s effort with the typed changes. Raises UsageError for any key that is no effort."""
        for line in overrides:
            key = line.lstrip("+").partition("=")[0]
            if key.partition(".")[0] not in _SECTIONS and not line.lstrip("+").startswith("output_dir="):
                raise UsageError(f"{command} takes only timing.*, timeout_s and output_dir. For {line}, measure again.")
        config = plan_sweep(overrides).config
        return cls(config.timing, config.timeout_s)

    def as_sections(self) -> Tree:
        """Returns it as the sections of a stored config."""
        return {"timing": self.timing.model_dump(mode="json"), "timeout_s": self.timeout_s}
