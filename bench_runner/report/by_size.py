"""Prints a replay's time and speed-up in each range of sizes."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console

from bench_runner.core import units
from bench_runner.core.row import Row, SizeFigures
from bench_runner.report.console import Field, print_table, say
from bench_runner.report.fields import size_range_text

_MOST_ROWS = 12  # Each takes several lines.


class _Line(NamedTuple):
    row: Row
    sizes: SizeFigures
    is_first: bool  # of its row


def print_by_size(console: Console, row_fields: Sequence[Field[Row]], rows: Sequence[Row]) -> None:
    """Prints the rows that were paired or, if none was, all replays. `row_fields` tell the rows apart."""
    replayed = [row for row in rows if row["by_size"] and not row["decoding"]]  # whose time goes by the output
    shown = [row for row in replayed if row["speedup"]] or replayed
    lines = [
        _Line(row, sizes, is_first=not place)
        for row in shown[:_MOST_ROWS]
        for place, sizes in enumerate(row["by_size"] or ())
    ]
    if len(lines) <= len(shown[:_MOST_ROWS]):  # With one range, it would repeat the totals.
        return
    say(console, "by size: the values in a call's largest tensor", "dim")
    print_table(console, [*map(_once_a_row, row_fields), *_FIELDS], lines)
    if len(shown) > _MOST_ROWS:
        say(console, f"{len(shown) - _MOST_ROWS} more rows have theirs in the by_size column.")


def _once_a_row(field: Field[Row]) -> Field[_Line]:
    return Field(field.heading, lambda line: field.text(line.row) if line.is_first else "", is_number=field.is_number)


def _share_text(line: _Line) -> str:
    total_s = sum(sizes["time_s"] for sizes in line.row["by_size"] or ())
    if not total_s:
        return ""
    return f"{line.sizes['time_s'] / total_s:.0%}"


def _speedup_text(line: _Line) -> str:
    if line.sizes["speedup"] is None:
        return ""
    return f"{line.sizes['speedup']:.2f}x"


_FIELDS: tuple[Field[_Line], ...] = (
    Field("size", lambda line: size_range_text(line.sizes)),
    Field("calls", lambda line: f"{line.sizes['calls']:,}"),
    Field("speed-up", _speedup_text),
    Field("a call", lambda line: units.seconds(line.sizes["time_s"] / line.sizes["calls"])),
    Field("of the time", _share_text),
    Field("typical shape", lambda line: "x".join(map(str, line.sizes["shape"]))),
)
