"""What changed from a row of A to its counterpart in B, and the gate that judges such changes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from bench_runner.comparing.culprits import Culprit
from bench_runner.comparing.origin import Origin
from bench_runner.core.columns import Figures
from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.comparison_columns import OF_EACH_SIDE
from bench_runner.store.differences import changed_environment, changed_settings, changed_sources
from bench_runner.timing.verdict import Ratio

GateOutcome = Literal["passed", "failed", "undecided"]

_MORE_MEMORY = 0.02  # the growth that is worth a word where no limit is set


@dataclass(frozen=True)
class CodeUsed:
    """The code that one side of a live comparison ran."""

    origin: Origin | None = None
    imported: dict[str, str] | None = None  # the file of each of the user's modules

    def as_columns(self) -> Figures:
        columns: Figures = {"ref": None, "code": None, "imported": self.imported}
        if self.origin:
            columns["ref"] = self.origin.ref
        if self.origin and not self.origin.commit:
            columns["code"] = str(self.origin)
        return columns


@dataclass(frozen=True)
class Comparison:
    """One benchmark of B against the same of A. The ratios are B's figure over A's."""

    a: Row
    b: Row | None  # None if B lacks it
    ratio: Ratio | None = None
    memory_ratio: float | None = None
    paired: bool = False
    notes: list[str] = field(default_factory=list)
    pair_ratios: list[float] | None = None
    culprits: list[Culprit] | None = None  # None if they were not looked for
    code_a: CodeUsed = CodeUsed()
    code_b: CodeUsed = CodeUsed()
    id: str | None = None  # once it is stored

    @property
    def verdict(self) -> str:
        if self.ratio:
            return self.ratio.verdict
        return "inconclusive"

    def is_slower(self, threshold: float) -> bool:
        return self.ratio is not None and self.verdict == "slower" and self.ratio.estimate > 1 + threshold

    def needs_more_memory(self, threshold: float | None = None) -> bool:
        if threshold is None:
            threshold = _MORE_MEMORY
        return (self.memory_ratio or 1) > 1 + threshold

    def regressions(self, threshold: float) -> list[str]:
        """Each way in which B is worse than the threshold allows, in words."""
        status_a = self.a["status"]
        status_b = self.b["status"] if self.b else "missing"
        regressions = []
        if status_b == Status.MISMATCH and status_a not in (Status.OK, Status.MISMATCH):
            regressions.append("gives a wrong output")
        if status_a == Status.OK and status_b != Status.OK:
            regressions.append(f"was ok and is now {status_b}")
        if self.ratio and self.is_slower(threshold):
            regressions.append(f"takes {self.ratio.estimate - 1:.1%} longer")
        if self.memory_ratio and self.needs_more_memory(threshold):
            regressions.append(f"needs {self.memory_ratio - 1:.1%} more memory")
        return regressions

    def is_undecided(self, threshold: float | None) -> bool:
        """Whether a slowdown beyond the threshold, or with none any change, is neither confirmed nor ruled out."""
        if threshold is None:
            return self.verdict == "inconclusive"
        if self.regressions(threshold):
            return False
        return self.ratio is None or not self.ratio.rules_out(threshold)

    def gate(self, threshold: float) -> GateOutcome:
        return Gate(threshold, is_strict=True).outcome([self])

    def as_line(self, threshold: float | None) -> Figures:
        """The comparison as a line of comparisons.parquet."""
        ratio = self.ratio
        line: Figures = {
            "comparison_id": self.id,
            "started_at": self.id and self.a["started_at"],
            "benchmark": self.a["benchmark"],
            "ratio": ratio and ratio.estimate,
            "ratio_low": ratio and ratio.low,
            "ratio_high": ratio and ratio.high,
            "typical_ratio": ratio and ratio.typical,
            "verdict": self.verdict,
            "ruled_out": ratio and ratio.most_slowdown,
            "paired": self.paired,
            "pairs": self.pair_ratios and len(self.pair_ratios),
            "pair_ratios": self.pair_ratios,
            "memory_ratio": self.memory_ratio,
            "fail_above": threshold,
            "gate": None,
            "regressions": None,
            "culprits": self.culprits and list(map(asdict, self.culprits)),
            "differences": self.differences(),
            "notes": self.notes,
        }
        if threshold is not None:
            line.update(gate=self.gate(threshold), regressions=self.regressions(threshold))
        columns_a = {**self.a, **self.code_a.as_columns()}
        columns_b = {**(self.b or {}), **self.code_b.as_columns()}
        for column in OF_EACH_SIDE:
            line[f"{column.name}_a"] = columns_a.get(column.name)
            line[f"{column.name}_b"] = columns_b.get(column.name)
        return line

    def differences(self) -> dict[str, tuple[Any, Any]]:
        """A's and B's value of each setting, version and source file that differs."""
        if self.b is None or not (self.a["device"] and self.b["device"]):
            return {}
        sources = {f"source of {name}": ("old", "changed") for name in changed_sources(self.a, self.b)}
        return changed_settings(self.a, self.b) | changed_environment(self.a, self.b) | sources


@dataclass(frozen=True)
class Gate:
    """The rule by which `compare` passes or fails."""

    limit: float | None = None  # the regression that it allows
    is_strict: bool = False  # whether it needs a verdict on every row

    @property
    def is_set(self) -> bool:
        return self.limit is not None or self.is_strict

    def outcome(self, comparisons: Sequence[Comparison]) -> GateOutcome:
        if self.limit is not None and any(comparison.regressions(self.limit) for comparison in comparisons):
            return "failed"
        if self.is_strict and any(comparison.is_undecided(self.limit) for comparison in comparisons):
            return "undecided"
        return "passed"


def memory_ratio(a: Row, b: Row) -> float | None:
    """B's peak over A's. None unless both are known."""
    if a["peak_memory_bytes"] and b["peak_memory_bytes"]:
        return b["peak_memory_bytes"] / a["peak_memory_bytes"]
    return None
