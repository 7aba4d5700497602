"""A rerun's figures beside the original's, with what changed in between."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import half_width
from bench_runner.report.text import setting_text
from bench_runner.status import Status
from bench_runner.store.differences import changed_environment, changed_settings, changed_sources


def _time(row: Row) -> str:
    if row["time_s"] is None:
        return row["status"] or ""
    note = "" if row["status"] == Status.OK else row["status"] or ""
    return " ".join(filter(None, (units.seconds(row["time_s"]), half_width(row), note)))


def _memory(row: Row) -> str:
    return "" if row["peak_memory_bytes"] is None else units.size(row["peak_memory_bytes"])


def _ratio(row: Row) -> str:
    return f"{row['time_s'] / row['old']['time_s']:.2f}" if row["time_s"] and row["old"]["time_s"] else ""


_FIELDS = (
    Field("signature", lambda row: row["signature"], False),
    Field("benchmark", lambda row: row["benchmark"], False),
    Field("old time", lambda row: _time(row["old"])),
    Field("new time", _time),
    Field("new/old", _ratio),
    Field("old memory", lambda row: _memory(row["old"])),
    Field("new memory", _memory),
)


def print_reproduction(console: Console, pairs: Sequence[tuple[Row, Row]]) -> None:
    """Each pair is an old row and a new one."""
    if not pairs:
        say(console, "There are no earlier figures to compare with.")
        return
    print_table(console, _FIELDS, [new | {"old": old} for old, new in pairs])
    say(console, "The two were measured at different times, so the ratio includes the machine's drift.", "dim")
    derived: dict[str, None] = {}
    environment: dict[str, None] = {}
    sources: dict[str, None] = {}
    for old, new in pairs:
        settings = _changes(changed_settings(old, new))
        if new["signature"] != old["signature"]:
            derived[f"{new['signature']} is derived from {old['signature']}: {', '.join(settings)}"] = None
        elif settings:
            derived[f"Measured with other settings: {', '.join(settings)}"] = None
        environment.update(dict.fromkeys(_changes(changed_environment(old, new))))
        sources.update(dict.fromkeys(changed_sources(old, new)))
    for line in derived:
        say(console, line)
    say(console, "The environment changed:" if environment else "The environment is the same.")
    for change in environment:
        say(console, f"  {change}")
    if sources:
        say(console, f"The model's source changed: {', '.join(sources)}", "yellow")
    elif all(old["source_files"] is not None and new["source_files"] is not None for old, new in pairs):
        say(console, "The model's source is the same.")


def _changes(changed: dict[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key} {setting_text(old)} -> {setting_text(new)}" for key, (old, new) in changed.items()]
