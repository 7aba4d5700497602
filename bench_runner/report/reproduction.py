"""A rerun's figures beside the original's, with what changed in between."""

from collections.abc import Sequence
from typing import TypedDict

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import half_width
from bench_runner.report.text import setting_text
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


def print_reproduction(console: Console, pairs: Sequence[tuple[Row, Row]]) -> None:
    """Prints the table and the changes for pairs of an old row and a new one."""
    if not pairs:
        say(console, "There are no earlier figures to compare with.")
        return
    print_table(console, _FIELDS, [_Rerun(old=old, new=new, status=new["status"]) for old, new in pairs])
    say(console, "The two were measured at different times, so the ratio includes the machine's drift.", "dim")
    _print_settings(console, pairs)
    _print_environment(console, pairs)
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


def _print_environment(console: Console, pairs: Sequence[tuple[Row, Row]]) -> None:
    changes = dict.fromkeys(change for old, new in pairs for change in _describe(changed_environment(old, new)))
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
