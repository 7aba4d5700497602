"""Where the memory goes, for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.memory_parts import PARTS
from bench_runner.core.row import Row
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import figure

_MOST_ROWS, _MOST_MODULES = 4, 6


def parts_text(parts: Mapping[Any, int]) -> str:
    """The largest first, less crumbs such as the loss."""
    shown = sorted((one for one in parts.items() if 1e5 * one[1] > sum(parts.values())), key=lambda one: -one[1])
    return ", ".join(f"{name} {units.size(size)}" for name, size in shown)


def _part(name: str) -> Field:
    return Field(name, lambda row: units.size(size) if (size := row["memory_parts"].get(name)) else "")


def print_memory(console: Console, fields: Sequence[Field], rows: Sequence[Row]) -> None:
    """`fields` tell the rows apart. The modules are listed only for a few rows."""
    if not (rows := [row for row in rows if row["memory_parts"]]):
        return
    say(console, "memory at the peak", "dim")
    print_table(
        console,
        [*fields, *map(_part, PARTS), figure("host", "host_memory_bytes", units.size)],
        rows,
        may_drop=False,
    )
    for row in rows if len(rows) <= _MOST_ROWS else ():
        name = f"{fields[0].text(row)}: " * (len(rows) > 1)
        if row["peak_at"]:
            say(console, f"{name}The peak is at {row['peak_at']}.")
        if modules := row["activations_by_module"]:
            shown = dict(sorted(modules.items(), key=lambda one: -one[1])[:_MOST_MODULES])
            rest = sum(modules.values()) - sum(shown.values())
            say(
                console,
                f"  Activations: {parts_text(shown)}" + f", and {units.size(rest)} elsewhere" * bool(rest) + ".",
            )
