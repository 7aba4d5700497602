"""Prints where the memory goes at a step's peak."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.memory_parts import PARTS
from bench_runner.core.row import Row
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import figure

_MOST_ROWS_WITH_MODULES = 4
_MOST_MODULES = 6
_CRUMBS_IN_THE_WHOLE = 1e5  # A part smaller than one of these, such as the loss, is left out.


def parts_text(parts: Mapping[Any, int]) -> str:
    """Returns named sizes as a list in words, the largest first."""
    total = sum(parts.values())
    shown = [(name, size) for name, size in _largest_first(parts) if _CRUMBS_IN_THE_WHOLE * size > total]
    return ", ".join(f"{name} {units.size(size)}" for name, size in shown)


def print_memory(console: Console, fields: Sequence[Field[Row]], rows: Sequence[Row]) -> None:
    """Prints a table of the rows' parts, and for a few rows also their modules. `fields` tell the rows apart."""
    rows = [row for row in rows if row["memory_parts"]]
    if not rows:
        return
    say(console, "memory at the peak", "dim")
    host_field = figure("host", "host_memory_bytes", units.size)
    print_table(console, [*fields, *map(_part_field, PARTS), host_field], rows, may_drop=False)
    if len(rows) > _MOST_ROWS_WITH_MODULES:
        return
    for row in rows:
        prefix = f"{fields[0].text(row)}: " if len(rows) > 1 else ""
        if row["peak_at"]:
            say(console, f"{prefix}The peak is at {row['peak_at']}.")
        if row["activations_by_module"]:
            say(console, f"  Activations: {_modules_text(row['activations_by_module'])}.")


def _largest_first(sizes: Mapping[Any, int]) -> list[tuple[Any, int]]:
    return sorted(sizes.items(), key=lambda item: -item[1])


def _part_field(part: str) -> Field[Row]:
    def text(row: Row) -> str:
        size = (row["memory_parts"] or {}).get(part)
        if not size:
            return ""
        return units.size(size)

    return Field(part, text)


def _modules_text(modules: Mapping[str, int]) -> str:
    shown = dict(_largest_first(modules)[:_MOST_MODULES])
    rest = sum(modules.values()) - sum(shown.values())
    if rest:
        return f"{parts_text(shown)}, and {units.size(rest)} elsewhere"
    return parts_text(shown)
