"""Lines and tables for a terminal."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TextIO, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bench_runner.core.row import Row
from bench_runner.report.row_files import file_of
from bench_runner.report.text import printable
from bench_runner.status import Status, is_failure
from bench_runner.store.store import Store

# What one line of a table is made from: a `Row`, a comparison, an operator of a profile.
Line = TypeVar("Line", contravariant=True)

# Headings, in the order in which they are dropped from a table that is too wide.
_DISPENSABLE = (
    ("step",),
    ("forward", "backward", "update", "other"),
    ("preparing",),
    ("compile",),
    ("items/s",),
    ("work",),
    ("parameters",),
    ("real time",),
    ("pays after",),
    ("time saved",),
    ("error",),
    ("memory saved",),
)
_GAP = "  "
_NARROWEST_TEXT = 14
_WIDTH_WITHOUT_TERMINAL = 100


@dataclass(frozen=True)
class Field(Generic[Line]):
    """One column of a table for people: its heading, and the function that gives a line's cell."""

    heading: str
    text: Callable[[Line], str]
    is_number: bool = True
    column: str | None = None  # the row's column that the HTML table sorts it by


def make_console(stream: TextIO) -> Console:
    """A console with markup switched off, so that a model named [red] stays text."""
    width = None if stream.isatty() else _WIDTH_WITHOUT_TERMINAL
    return Console(file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False, width=width)


def say(console: Console, text: str = "", style: str = "") -> None:
    """Prints one line, with its control characters escaped."""
    line = Text(printable(text), style)
    if console.file is sys.stderr:
        with suppress(OSError):  # A message that standard error cannot take is no reason to stop a sweep.
            console.print(line, soft_wrap=True)
    else:
        console.print(line, soft_wrap=True)


def status_style(status: str | None) -> str:
    if status is None or status == Status.OK:
        return ""
    return "red" if is_failure(status) else "yellow"


def failure_note(row: Row, store: Store) -> str:
    """The status and the error of a row that is not `ok`, and for a failure in this store its log."""
    note = f"{row['status']}: {row['error']}"
    if is_failure(row["status"]) and not row["imported_from"]:
        note += f"\n  log: {file_of(row, store.log_path(row['signature'], row['run_id']))}"
    return note


@dataclass(frozen=True)
class _Column:
    heading: str
    is_number: bool
    cells: list[str]

    @cached_property
    def width(self) -> int:
        return max(map(cell_len, (self.heading, *self.cells)))

    def shortened(self, max_width: int) -> "_Column":
        """The column with the middle cut out of each long text. No figure is ever cut."""
        if self.width <= max_width or self.is_number:
            return self
        return _Column(self.heading, self.is_number, [_without_middle(cell, max_width) for cell in self.cells])

    def padded(self, cell: str) -> str:
        padding = " " * (self.width - cell_len(cell))
        return padding + cell if self.is_number else cell + padding


def _without_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    head = max_length // 3
    tail = max_length - head - 1
    return f"{text[:head]}…{text[-tail:]}"


def print_table(console: Console, fields: Sequence[Field[Line]], rows: Sequence[Line], may_drop: bool = True) -> None:
    """Prints a table without its empty columns.

    A table that is too wide first loses its least useful columns, if `may_drop`. It then goes on below, with its
    first column again.
    """
    columns = [column.shortened(console.width // 2) for column in _filled_columns(fields, rows)]
    if may_drop:
        columns = _dropped_to_fit(columns, _DISPENSABLE, console.width)
    _print_in_blocks(console, columns, [_line_style(row) for row in rows])


def print_narrowed_table(
    console: Console, fields: Sequence[Field[Line]], rows: Sequence[Line], dispensable: Sequence[Sequence[str]] = ()
) -> None:
    """Prints a table with one line for each row.

    A table that is too wide loses the `dispensable` headings in turn, and then the middle of its longest texts.
    """
    columns = _dropped_to_fit(_filled_columns(fields, rows), dispensable, console.width)
    for max_width in range(console.width, _NARROWEST_TEXT - 1, -1):
        narrowed = [column.shortened(max_width) for column in columns]
        if _width(narrowed) <= console.width:
            columns = narrowed
            break
    _print_in_blocks(console, columns, [_line_style(row) for row in rows])


def _filled_columns(fields: Sequence[Field[Line]], rows: Sequence[Line]) -> list[_Column]:
    columns = [
        _Column(field.heading, field.is_number, [printable(field.text(row)) for row in rows]) for field in fields
    ]
    return [column for column in columns if any(column.cells)]


def _dropped_to_fit(columns: list[_Column], dispensable: Sequence[Sequence[str]], max_width: int) -> list[_Column]:
    for headings in dispensable:
        if _width(columns) > max_width:
            columns = [column for column in columns if column.heading not in headings]
    return columns


def _print_in_blocks(console: Console, columns: list[_Column], styles: Sequence[str]) -> None:
    """Prints as many columns as fit, and the rest below them, with the first column again."""
    block = columns[:1]
    for column in columns[1:]:
        if len(block) > 1 and _width([*block, column]) > console.width:
            _print_columns(console, block, styles)
            block = columns[:1]
        block.append(column)
    if block:
        _print_columns(console, block, styles)


def _line_style(line: object) -> str:
    return status_style(line.get("status")) if isinstance(line, Mapping) else ""


def _width(columns: Sequence[_Column]) -> int:
    return sum(column.width + len(_GAP) for column in columns) - len(_GAP)


def _print_columns(console: Console, columns: Sequence[_Column], styles: Sequence[str]) -> None:
    def aligned(cells: Iterable[str]) -> str:
        return _GAP.join(column.padded(cell) for column, cell in zip(columns, cells, strict=True)).rstrip()

    text = Text.assemble((aligned(column.heading for column in columns), "dim"))
    for number, style in enumerate(styles):
        text.append("\n" + aligned(column.cells[number] for column in columns), style)
    console.print(text, soft_wrap=True)
