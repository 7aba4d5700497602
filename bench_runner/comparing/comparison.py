"""Matches two sets of rows, and judges what changed between them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bench_runner.comparing.culprits import Culprit
from bench_runner.comparing.drift import disturbance_of
from bench_runner.config.planning.groups import paths_of
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.comparison_columns import OF_EACH_SIDE
from bench_runner.store.differences import changed_environment, changed_settings, changed_sources, swept_over_paths
from bench_runner.timing.verdict import Ratio, confidence_for

_MORE_MEMORY = 0.02  # that is worth a word where no limit is set


@dataclass(frozen=True)
class Side:
    rows: list[Row]  # oldest first
    is_one_experiment: bool  # named by a signature or a run
    is_foreign: bool = False

    def on(self, kind: str | None) -> "Side":
        """The rows of the one kind of device whose name contains `kind`."""
        if kind is None:
            return self
        names = sorted({row["device_name"] for row in self.rows} - {None})
        matching = [name for name in names if name == kind] or [name for name in names if kind.lower() in name.lower()]
        if len(matching) != 1:
            raise UsageError(f"{kind} does not name one kind of device. {nearest(kind, matching or names)}")
        rows = [row for row in self.rows if row["device_name"] in (matching[0], None)]
        return Side(rows, self.is_one_experiment, self.is_foreign)

    def latest_to_run(self) -> list[Row]:
        """Of a signature's runs, the last of each benchmark. The user's own goes before an imported one."""
        if not self.is_one_experiment:
            return self.rows
        in_order = sorted(self.rows, key=lambda row: not row["imported_from"])
        return list({row["benchmark"]: row for row in in_order}.values())


@dataclass(frozen=True)
class Comparison:
    a: Row
    b: Row | None  # None if B lacks it
    ratio: Ratio | None = None
    memory_ratio: float | None = None
    paired: bool = False
    notes: list[str] = field(default_factory=list)
    pair_ratios: list[float] | None = None
    culprits: list[Culprit] | None = None  # None if they were not looked for
    id: str | None = None  # once it is stored

    @property
    def verdict(self) -> str:
        return self.ratio.verdict if self.ratio else "inconclusive"

    def is_slower(self, threshold: float) -> bool:
        return self.ratio is not None and self.verdict == "slower" and self.ratio.estimate > 1 + threshold

    def is_hungrier(self, threshold: float | None = None) -> bool:
        return (self.memory_ratio or 1) > 1 + (_MORE_MEMORY if threshold is None else threshold)

    def regressions(self, threshold: float) -> list[str]:
        found = []
        if self.b and self.b["status"] == Status.MISMATCH and self.a["status"] not in (Status.OK, Status.MISMATCH):
            found.append("gives a wrong output")
        if self.a["status"] == Status.OK and (self.b is None or self.b["status"] != Status.OK):
            found.append(f"was ok and is now {self.b['status'] if self.b else 'missing'}")
        if self.ratio and self.is_slower(threshold):
            found.append(f"takes {self.ratio.estimate - 1:.1%} longer")
        if self.memory_ratio and self.is_hungrier(threshold):
            found.append(f"needs {self.memory_ratio - 1:.1%} more memory")
        return found

    def is_undecided(self, threshold: float | None) -> bool:
        """Whether a slowdown beyond the threshold, or with none any change, is neither confirmed nor ruled out."""
        if threshold is not None and self.regressions(threshold):
            return False
        if self.ratio is None:
            return True
        return self.verdict == "inconclusive" if threshold is None else not self.ratio.rules_out(threshold)

    def gate(self, threshold: float) -> str:
        return "failed" if self.regressions(threshold) else "undecided" if self.is_undecided(threshold) else "passed"

    def as_line(self, threshold: float | None) -> Figures:
        """With the columns of comparisons.parquet."""
        ratio, sides = self.ratio, {"a": self.a, "b": self.b or {}}
        return {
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
            "gate": None if threshold is None else self.gate(threshold),
            "regressions": None if threshold is None else self.regressions(threshold),
            "culprits": self.culprits and list(map(asdict, self.culprits)),
            "differences": self.differences(),
            "notes": self.notes,
            **{f"{one.name}_{side}": row.get(one.name) for one in OF_EACH_SIDE for side, row in sides.items()},
        }

    def differences(self) -> dict[str, tuple[Any, Any]]:
        if self.b is None or not (self.a["device"] and self.b["device"]):
            return {}
        sources = {f"source of {name}": ("old", "changed") for name in changed_sources(self.a, self.b)}
        return changed_settings(self.a, self.b) | changed_environment(self.a, self.b) | sources


@dataclass(frozen=True)
class Gate:
    limit: float | None = None  # the regression that it allows
    is_strict: bool = False  # whether it needs a verdict on every row

    @property
    def is_set(self) -> bool:
        return self.limit is not None or self.is_strict

    def outcome(self, comparisons: Sequence[Comparison]) -> str:
        if self.limit is not None and any(one.regressions(self.limit) for one in comparisons):
            return "failed"
        return "undecided" if self.is_strict and any(one.is_undecided(self.limit) for one in comparisons) else "passed"


def without_latest_run(side: Side, name: str) -> Side:
    """A signature compared with itself means its last run but one against its last."""
    earlier = [row for row in side.rows if row["run_id"] != side.rows[-1]["run_id"]]
    if not earlier:
        raise UsageError(f"{name} has fewer than two runs. Reproduce it first, or add --live.")
    return Side(earlier, side.is_one_experiment)


def match(a: Side, b: Side, across_devices: bool) -> list[tuple[Row, Row | None]]:
    """The latest row of each experiment, benchmark and kind of device in A, with its counterpart in B."""
    signatures = [{row["signature"] for row in side.rows} for side in (a, b)]
    by_experiment = not all(len(own) == 1 for own in signatures)
    by_paths = {one for side in (a, b) if not side.is_one_experiment for one in swept_over_paths(side.rows)}

    def key_of(row: Row) -> tuple[Any, ...]:
        paths = row["signature"] in by_paths and paths_of(row["config"])
        return by_experiment and row["signature"], paths, row["benchmark"], across_devices or row["device_name"]

    def latest(side: Side) -> dict[tuple[Any, ...], Row]:
        return {key_of(row): row for row in side.rows if row["status"] != Status.CANCELLED}

    ours, theirs = latest(a), latest(b)
    pairs = [(row, theirs.get(key)) for key, row in ours.items()]
    if ours and not theirs:  # B finished nothing, so all of A is missing from it.
        return pairs
    if not any(counterpart for _, counterpart in pairs):
        kinds = [", ".join(sorted({str(row["device_name"]) for row in side.values()})) for side in (ours, theirs)]
        if kinds[0] != kinds[1] and not across_devices and ours:
            raise UsageError(
                f"A ran on {kinds[0]}, and B on {kinds[1]}. To compare those, add --a-device and --b-device."
            )
        raise UsageError("A and B have no experiment and benchmark in common. Compare two signatures instead.")
    # Naming two experiments asks only about what both have.
    return [pair for pair in pairs if pair[1]] if a.is_one_experiment and b.is_one_experiment else pairs


def compare_stored(pairs: list[tuple[Row, Row | None]], drift: float) -> list[Comparison]:
    def is_timed(a: Row, b: Row | None) -> bool:
        return bool(b and a["time_s"] and b["time_s"])

    if any(row and row["status"] is None for pair in pairs for row in pair):
        raise UsageError("An experiment has not run yet. Reproduce it first, or add --live.")
    confidence = confidence_for(sum(is_timed(*pair) for pair in pairs))

    def compared(a: Row, b: Row | None) -> Comparison:
        if not (b and is_timed(a, b)):
            return Comparison(a, b)
        notes = [
            f"{name}'s run of {row['signature']} had {cause}, so its time gives no verdict. Measure it again."
            for name, row in (("A", a), ("B", b))
            if (cause := disturbance_of(row))
        ]
        ratio = None if notes else Ratio.of_stored(a, b, drift, confidence)
        return Comparison(a, b, ratio, memory_ratio(a, b), notes=notes)

    return [compared(a, b) for a, b in pairs]


def memory_ratio(a: Row, b: Row) -> float | None:
    return (
        b["peak_memory_bytes"] / a["peak_memory_bytes"] if a["peak_memory_bytes"] and b["peak_memory_bytes"] else None
    )
