"""One signature's measurements, over commits and versions."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bench_runner.comparing.drift import disturbance_of
from bench_runner.core.columns import Figures
from bench_runner.core.row import Row, value_of
from bench_runner.status import Status

_SIDE_COLUMNS = (
    *("git_commit", "git_dirty", "source_hash", "torch_version", "python_version", "device_name", "hostname"),
    *("status", "time_s", "peak_memory_bytes"),
)
_RUN_COLUMNS = ("time_low_s", "time_high_s", "run_id", "imported_from")
_RATIO_COLUMNS = ("ratio", "ratio_low", "ratio_high", "verdict")
HISTORY_KEYS = (
    "signature",
    "benchmark",
    "started_at",
    "subject",
    *_SIDE_COLUMNS,
    *_RUN_COLUMNS,
    "comparison_id",
    *_RATIO_COLUMNS,
    "against",
    "disturbance",
)


def measurements(signature: str, rows: Sequence[Row], comparisons: Sequence[Figures]) -> list[Figures]:
    """A line for each of the signature's rows, and for each side that it had in a live comparison. Oldest first."""
    lines = [_line_of_row(row) for row in rows if row["started_at"]]
    for comparison in comparisons:
        lines += _lines_of_comparison(signature, comparison)
    return sorted((dict.fromkeys(HISTORY_KEYS) | line for line in lines), key=lambda line: line["started_at"])


def _line_of_row(row: Row) -> Figures:
    line = {name: value_of(row, name) for name in HISTORY_KEYS if name not in _RATIO_COLUMNS}
    return line | {"disturbance": disturbance_of(row)}


def _lines_of_comparison(signature: str, comparison: Figures) -> Iterator[Figures]:
    for side in "ab":
        if comparison[f"signature_{side}"] != signature:
            continue
        line: Figures = {"signature": signature}
        line |= {name: comparison[name] for name in ("benchmark", "started_at", "comparison_id")}
        line |= {name: comparison[f"{name}_{side}"] for name in _SIDE_COLUMNS}
        if side == "b" and comparison["signature_a"] == signature and comparison["ratio"]:
            line |= {name: comparison[name] for name in _RATIO_COLUMNS}
            line["against"] = _describe_a(comparison)
        yield line


def _describe_a(comparison: Figures) -> str:
    """A's commit, with its torch and its device where those differ from B's."""
    code = (comparison["git_commit_a"] or "")[:7]
    if comparison["git_dirty_a"]:
        code += " (edited)"
    words = [code]
    if comparison["torch_version_a"] != comparison["torch_version_b"]:
        words.append(f"torch {comparison['torch_version_a']}")
    if comparison["device_name_a"] != comparison["device_name_b"]:
        words.append(str(comparison["device_name_a"]))
    return " ".join(filter(None, words)) or "other code"


@dataclass(frozen=True)
class Version:
    """The measurements of the same code and torch, of one benchmark on one kind of device."""

    lines: list[Figures]

    def values(self, name: str) -> list[float]:
        """The measured values of a column. A time counts only if the device was neither shared nor throttled."""
        lines = [line for line in self.lines if not (name.endswith("_s") and line["disturbance"])]
        return [line[name] for line in lines if line["status"] == Status.OK and line[name] is not None]

    def median(self, name: str) -> float | None:
        values = self.values(name)
        return statistics.median(values) if values else None

    @property
    def paired(self) -> Figures | None:
        """The latest line from a live comparison in which this version was B."""
        return next((line for line in reversed(self.lines) if line["ratio"]), None)


def versions(lines: Sequence[Figures]) -> dict[tuple[str, str | None], list[Version]]:
    """The versions of each benchmark and kind of device, in the order of `lines`."""
    sections: dict[tuple[str, str | None], dict[tuple[object, ...], Version]] = {}
    for line in lines:
        code: tuple[object, ...] = (line["git_commit"],)
        if line["git_dirty"] or not line["git_commit"]:  # The commit alone does not say what ran.
            code += (line["source_hash"],)
        section = sections.setdefault((line["benchmark"], line["device_name"]), {})
        section.setdefault((code, line["torch_version"]), Version([])).lines.append(line)
    return {key: list(section.values()) for key, section in sections.items()}


def by_commit(lines: Sequence[Figures], subjects: Mapping[str, str]) -> list[Figures]:
    """The lines in the order of `subjects`, with their subjects. Any other stays after what was measured earlier."""
    places = {commit: place for place, commit in enumerate(subjects)}
    latest_place = -1
    placed = []
    for line in lines:
        place = places.get(line["git_commit"], latest_place)
        latest_place = max(latest_place, place)
        placed.append((place, line | {"subject": subjects.get(line["git_commit"])}))
    return [line for _, line in sorted(placed, key=lambda pair: pair[0])]
