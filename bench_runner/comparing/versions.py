"""One signature's measurements, over commits and versions."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bench_runner.comparing.drift import disturbance_of
from bench_runner.core.columns import Figures
from bench_runner.status import Status

_MEASURED = (
    *("git_commit", "git_dirty", "source_hash", "torch_version", "python_version", "device_name", "hostname"),
    *("status", "time_s", "peak_memory_bytes"),
)
_OF_A_RUN = ("time_low_s", "time_high_s", "run_id", "imported_from")
_PAIRED = ("ratio", "ratio_low", "ratio_high", "verdict")
HISTORY_KEYS = (
    "signature",
    "benchmark",
    "started_at",
    "subject",
    *_MEASURED,
    *_OF_A_RUN,
    "comparison_id",
    *_PAIRED,
    "against",
    "disturbance",
)


def measurements(signature: str, rows: Sequence[Figures], comparisons: Sequence[Figures]) -> list[Figures]:
    """One for each run, and for each side that it had in a live comparison. Oldest first."""
    found = [
        {name: row.get(name) for name in HISTORY_KEYS if name not in _PAIRED} | {"disturbance": disturbance_of(row)}
        for row in rows
        if row["started_at"]
    ]
    found += [side for line in comparisons for side in _sides(signature, line)]
    return sorted((dict.fromkeys(HISTORY_KEYS) | one for one in found), key=lambda one: one["started_at"])


def _sides(signature: str, line: Figures) -> Iterator[Figures]:
    shared = {name: line[name] for name in ("benchmark", "started_at", "comparison_id")} | {"signature": signature}
    for side in (side for side in "ab" if line[f"signature_{side}"] == signature):
        own = shared | {name: line[f"{name}_{side}"] for name in _MEASURED}
        if side == "b" and line["signature_a"] == signature and line["ratio"]:
            own |= {name: line[name] for name in _PAIRED} | {"against": _what_a_was(line)}
        yield own


def _what_a_was(line: Figures) -> str:
    words = [(line["git_commit_a"] or "")[:7] + " (edited)" * bool(line["git_dirty_a"])]
    words += [f"torch {line['torch_version_a']}"] * (line["torch_version_a"] != line["torch_version_b"])
    words += [str(line["device_name_a"])] * (line["device_name_a"] != line["device_name_b"])
    return " ".join(filter(None, words)) or "other code"


@dataclass(frozen=True)
class Version:
    """The measurements of the same code and torch, of one benchmark on one kind of device."""

    lines: list[Figures]

    def values(self, name: str) -> list[float]:
        """A time counts only if the device was neither shared nor throttled."""
        lines = [line for line in self.lines if not (name.endswith("_s") and line["disturbance"])]
        return [line[name] for line in lines if line["status"] == Status.OK and line[name] is not None]

    def median(self, name: str) -> float | None:
        return statistics.median(values) if (values := self.values(name)) else None

    @property
    def paired(self) -> Figures | None:
        """The latest in which it was B."""
        return next((line for line in reversed(self.lines) if line["ratio"]), None)


def versions(lines: Sequence[Figures]) -> dict[tuple[str, str | None], list[Version]]:
    """By benchmark and kind of device, in the order of `lines`."""
    found: dict[tuple[str, str | None], dict[tuple[object, ...], Version]] = {}
    for line in lines:
        edits = (line["git_dirty"] or not line["git_commit"]) and (line["source_hash"] or True)
        section = found.setdefault((line["benchmark"], line["device_name"]), {})
        section.setdefault((line["git_commit"], edits, line["torch_version"]), Version([])).lines.append(line)
    return {key: list(section.values()) for key, section in found.items()}


def by_commit(lines: Sequence[Figures], subjects: Mapping[str, str]) -> list[Figures]:
    """`subjects` are in git's order. Any other commit stays after what was measured before it."""
    places, place, placed = {commit: number for number, commit in enumerate(subjects)}, -1, []
    for line in lines:
        place = max(place, own := places.get(line["git_commit"], place))
        placed.append((own, line | {"subject": subjects.get(line["git_commit"])}))
    return [line for _, line in sorted(placed, key=lambda pair: pair[0])]
