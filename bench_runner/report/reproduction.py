"""A rerun's figures beside the original's, with what changed in between."""

from collections.abc import Sequence
from typing import Any, TypedDict

from rich.console import Console

from bench_runner.config.experiment import Plan
from bench_runner.core import units
from bench_runner.core.row import Row, value_of
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import half_width
from bench_runner.report.text import setting_text
from bench_runner.run.originals import Replay
from bench_runner.run.reproduce import beside_originals
from bench_runner.status import Status
from bench_runner.store.differences import Changes, changed_environment, changed_settings, changed_sources


class _Rerun(TypedDict):
    old: Row
    new: Row
    status: str  # the new row's, which colours the line


def _time(row: Row) -> str:
    words = []
    if row["time_s"] is not None:
        words += [units.seconds(row["time_s"]), half_width(row)]
    if row["time_s"] is None or row["status"] != Status.OK:
        words.append(row["status"])
    return " ".join(filter(None, words))


def _memory(row: Row) -> str:
    return "" if row["peak_memory_bytes"] is None else units.size(row["peak_memory_bytes"])


def _ratio(rerun: _Rerun) -> str:
    old_s = rerun["old"]["time_s"]
    new_s = rerun["new"]["time_s"]
    return f"{new_s / old_s:.2f}" if old_s and new_s else ""


_FIELDS: tuple[Field[_Rerun], ...] = (
    Field("signature", lambda rerun: rerun["new"]["signature"], is_number=False),
    Field("benchmark", lambda rerun: rerun["new"]["benchmark"], is_number=False),
    Field("old time", lambda rerun: _time(rerun["old"])),
    Field("new time", lambda rerun: _time(rerun["new"])),
    Field("new/old", _ratio),
    Field("old memory", lambda rerun: _memory(rerun["old"])),
    Field("new memory", lambda rerun: _memory(rerun["new"])),
)


class _MachineLine(TypedDict):
    label: str
    old: str
    new: str


_MACHINE_LABELS = {
    "device_name": "device",
    "device_memory_bytes": "device memory",
    "cpu_name": "CPU",
    "cpu_count": "cores",
    "threads": "threads",
    "platform": "system",
    "python_version": "Python",
    "torch_version": "torch",
    "cuda_version": "CUDA",
    "cudnn_version": "cuDNN",
    "driver_version": "driver",
    "bench_runner_version": "bench-runner",
}
_MACHINE_FIELDS: tuple[Field[_MachineLine], ...] = (
    Field("machine", lambda line: line["label"], is_number=False),
    Field("theirs (old)", lambda line: line["old"], is_number=False),
    Field("yours (new)", lambda line: line["new"], is_number=False),
)
_FIGURES = ("signature", "run_id", "status", "error", "time_s", "time_low_s", "time_high_s", "peak_memory_bytes")


def reproduction_as_json(replay: Replay, plan: Plan, rows: Sequence[Row]) -> dict[str, Any]:
    """The object of `reproduce --format json`. It has no rows after a dry run, or while its jobs are queued."""
    old_rows = {id(new): old for old, new in beside_originals(replay, plan, rows)}
    return {
        "sweep_id": rows[0]["sweep_id"] if rows else None,
        "signatures": [experiment.signature for experiment in plan.experiments],
        "rows": [_rerun_as_json(old_rows.get(id(new)), new, replay.changed_packages) for new in rows],
        "warnings": list(plan.warnings),
    }


def _rerun_as_json(old: Row | None, new: Row, changed_packages: Changes) -> dict[str, Any]:
    def figures(row: Row) -> dict[str, Any]:
        machine = {name: value_of(row, name) for name in _MACHINE_LABELS}
        return {name: value_of(row, name) for name in _FIGURES} | {"machine": machine}

    def as_json(changes: Changes) -> dict[str, Any]:
        return {key: {"old": before, "new": after} for key, (before, after) in changes.items()}

    rerun = {"benchmark": new["benchmark"], "old": None, "new": figures(new)}
    if old is None:
        return rerun
    return rerun | {
        "old": figures(old),
        "changed_settings": as_json(changed_settings(old, new)),
        "changed_environment": as_json(_changed_environment(old, new) | changed_packages),
        "changed_sources": changed_sources(old, new),
    }


def print_reproduction(
    console: Console, pairs: Sequence[tuple[Row, Row]], changed_packages: Changes, is_someone_elses: bool
) -> None:
    """Prints the table and the changes for pairs of an old row and a new one."""
    if not pairs:
        say(console, "There are no earlier figures to compare with.")
        return
    print_table(console, _FIELDS, [_Rerun(old=old, new=new, status=new["status"]) for old, new in pairs])
    if is_someone_elses:
        say(console, "The two were not measured together, so the ratio compares the machines too.", "dim")
        say(console)
        print_table(console, _MACHINE_FIELDS, _machine_lines(pairs), may_drop=False)
    else:
        say(console, "The two were measured at different times, so the ratio includes the machine's drift.", "dim")
    _print_settings(console, pairs)
    _print_environment(console, pairs, changed_packages)
    _print_sources(console, pairs)


def _print_settings(console: Console, pairs: Sequence[tuple[Row, Row]]) -> None:
    lines = []
    for old, new in pairs:
        changes = ", ".join(_describe(changed_settings(old, new)))
        if new["signature"] != old["signature"]:
            lines.append(f"{new['signature']} is derived from {old['signature']}: {changes}")
        elif changes:
            lines.append(f"Measured with other settings: {changes}")
    for line in dict.fromkeys(lines):
        say(console, line)


def _machine_lines(pairs: Sequence[tuple[Row, Row]]) -> list[_MachineLine]:
    lines = []
    for column, label in _MACHINE_LABELS.items():
        theirs = _machine_text([old for old, _ in pairs], column)
        yours = _machine_text([new for _, new in pairs], column)
        if theirs or yours:
            lines.append(_MachineLine(label=label, old=theirs, new=yours))
    return lines


def _machine_text(rows: Sequence[Row], column: str) -> str:
    """A column's values in these rows, of which a sweep on a cluster may have several."""
    values = dict.fromkeys(value_of(row, column) for row in rows if value_of(row, column) is not None)
    return ", ".join(units.size(value) if column.endswith("_bytes") else str(value) for value in values)


def _changed_environment(old: Row, new: Row) -> Changes:
    """What differs, but for the names of a machine and its GPU, where a bundle has left those out."""
    changes = changed_environment(old, new)
    if old["hostname"] is None:
        changes.pop("hostname", None)
        changes.pop("device_uuid", None)
    return changes


def _print_environment(console: Console, pairs: Sequence[tuple[Row, Row]], changed_packages: Changes) -> None:
    all_changes = [*(_changed_environment(old, new) for old, new in pairs), changed_packages]
    changes = dict.fromkeys(line for change in all_changes for line in _describe(change))
    say(console, "The environment changed:" if changes else "The environment is the same.")
    for change in changes:
        say(console, f"  {change}")


def _print_sources(console: Console, pairs: Sequence[tuple[Row, Row]]) -> None:
    modules = dict.fromkeys(module for old, new in pairs for module in changed_sources(old, new))
    if modules:
        say(console, f"The model's source changed: {', '.join(modules)}", "yellow")
    elif all(old["source_files"] is not None and new["source_files"] is not None for old, new in pairs):
        say(console, "The model's source is the same.")


def _describe(changes: Changes) -> list[str]:
    return [f"{key} {setting_text(old)} -> {setting_text(new)}" for key, (old, new) in changes.items()]
