"""What a bisection came to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from bench_runner.comparing.comparison import Comparison

Conclusion = Literal["found", "one_of_several", "unconfirmed", "no_regression", "undecided"]
_OF_THE_LAST = ("ratio", "ratio_low", "ratio_high", "verdict", "memory_ratio", "culprits")


@dataclass(frozen=True)
class Bisection:
    outcome: Conclusion
    by: str | None  # time or memory
    whole: Comparison  # of the bad commit against the good one
    last: Comparison | None = None  # of the first bad commit against the last before it that runs
    suspects: dict[str, str] = field(default_factory=dict)  # each one's subject
    skipped: dict[str, str] = field(default_factory=dict)  # why each does not run
    notes: list[str] = field(default_factory=list)

    @property
    def commit(self) -> str | None:
        return next(iter(self.suspects)) if self.outcome == "found" else None

    @property
    def is_answer(self) -> bool:
        return self.outcome in ("found", "no_regression")

    def as_json(self) -> dict[str, Any]:
        whole, last = self.whole.as_line(None), (self.last or self.whole).as_line(None)
        return {
            "commit": self.commit,
            "outcome": self.outcome,
            "by": self.by,
            "signature": whole["signature_a"],
            "benchmark": whole["benchmark"],
            "against": last["git_commit_a"],
            **{name: last[name] for name in _OF_THE_LAST},
            "suspects": self.suspects,
            "skipped": self.skipped,
            "whole": whole,
            "notes": [*last["notes"], *self.notes],
        }
