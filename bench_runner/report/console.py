"""Lines and tables for a terminal."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bench_runner.core.row import Row
from bench_runner.report.text import printable, short_path
from bench_runner.status import Status, is_failure
from bench_runner.store.store import Store

# Dropped in this order from a table that is too wide.
_DISPENSABLE = (
    ("step",),
    ("forward", "backward", "update", "other"),
    ("compile",),
    ("items/s",),
    ("real time",),
    ("pays after",),
    ("time saved",),
    ("error",),
    ("memory saved",),
)


@dataclass(frozen=True)
class Field:
    heading: str
    text: Callable[[Row], str]
    is_number: bool = True
    column: str | None = None  # what it sorts by


def make_console(stream: TextIO) -> Console:
    """Markup is off, so that a model named [red] stays text."""
    width = None if stream.isatty() else 100
    return Console(file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False, width=width)


def say(console: Console, text: str = "", style: str = "") -> None:
    """A message that standard error cannot take is no reason to stop a sweep."""
    with suppress(OSError) if console.file is sys.stderr else nullcontext():
        console.print(Text(printable(text), style), soft_wrap=True)


def status_style(status: str | None) -> str:
    return "" if status is None or status == Status.OK else "red" if is_failure(status) else "yellow"


def print_table(console: Console, fields: Sequence[Field], rows: Sequence[Row], may_drop: bool = True) -> None:
    """Leaves out empty columns. If it is still too wide it goes on below, with its first column again."""
    columns = [_Column(field, [printable(field.text(row)) for row in rows]) for field in fields]
    columns = [column.shortened(console.width // 2) for column in columns if any(column.cells)]
    for headings in _DISPENSABLE if may_drop else ():
        if _width(columns) > console.width:
            columns = [column for column in columns if column.field.heading not in headings]
    part = columns[:1]
    for column in columns[1:]:
        if len(part) > 1 and _width([*part, column]) > console.width:
            _print_columns(console, part, rows)
            part = columns[:1]
        part.append(column)
    _print_columns(console, part, rows)


@dataclass(frozen=True)
class _Column:
    field: Field
    cells: list[str]

    @cached_property
    def width(self) -> int:
        return max(map(cell_len, (self.field.heading, *self.cells)))

    def shortened(self, most: int) -> "_Column":
        """Long text loses its middle. No figure is ever cut."""
        if self.width <= most or self.field.is_number:
            return self
        return _Column(
            self.field,
            [
                cell if len(cell) <= most else f"{cell[: most // 3]}…{cell[most // 3 + 1 - most :]}"
                for cell in self.cells
            ],
        )


def _width(columns: Sequence[_Column]) -> int:
    return sum(column.width + 2 for column in columns) - 2


def _print_columns(console: Console, columns: Sequence[_Column], rows: Sequence[Row]) -> None:
    def line(cells: Iterable[str]) -> str:
        padded = (
            (cell, " " * (column.width - cell_len(cell)), column.field.is_number)
            for cell, column in zip(cells, columns, strict=True)
        )
        return "  ".join(gap + cell if is_number else cell + gap for cell, gap, is_number in padded).rstrip()

    if columns:
        text = Text.assemble((line(column.field.heading for column in columns), "dim"))
        for row, cells in zip(rows, zip(*(column.cells for column in columns), strict=True), strict=True):
            text.append("\n" + line(cells), status_style(row.get("status")))
        console.print(text, soft_wrap=True)


def failure_note(row: Row, store: Store) -> str:
    log = f"\n  log: {short_path(store.log_path(row['signature'], row['run_id']))}"
    return f"{row['status']}: {row['error']}" + (log if is_failure(row["status"]) and not row["imported_from"] else "")
