"""The results as tables for a terminal: one for each model, benchmark and kind of device."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bench_runner.experiment.keys import SETTING
from bench_runner.report.fields import FIGURES, LOADER_FIGURES, SPEEDUP_FIGURES, STAGE_FIGURES, Field, setting_fields
from bench_runner.report.notes import causes_and_warnings
from bench_runner.report.text import printable, setting_text, short_path
from bench_runner.results.differences import MAIN_SETTINGS, settings_of, varying_keys, varying_paths
from bench_runner.results.store import Store
from bench_runner.results.table import Row, in_sections
from bench_runner.status import Status, is_failure

_MODEL_NAMES = ("model.name", "model.type", "model.config", "model.sig", "model.checkpoint")
_MOST_NOTES = 20


# Dropped in this order from a table that is too wide.
_DISPENSABLE = (
    ("step",),
    ("forward", "backward", "update"),
    ("compile",),
    ("items/s",),
    ("real time",),
    ("pays after",),
    ("time saved",),
    ("error",),
    ("memory saved",),
)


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


def print_results(console: Console, rows: Sequence[Row], store: Store, with_history: bool = False) -> None:
    for (model, benchmark, device), section in in_sections(rows).items():
        varying = varying_keys(section)
        settings = settings_of(section[0])
        named = [key for key in (*_MODEL_NAMES, *MAIN_SETTINGS[1:]) if key not in varying and settings.get(key)]
        shared = [f"{key}={setting_text(settings[key])}" for key in named]
        say(console, f"{model} {benchmark}" + (f" on {device}" if device else ""), "bold")
        if shared:
            say(console, " ".join(shared), "dim")
        fields = setting_fields(varying)
        if with_history:
            fields[0] = Field("started (UTC)", lambda row: row["started_at"][:19].replace("T", " "), False)
        if any(row["status"] != Status.OK for row in section):
            fields.append(Field("status", lambda row: row["status"], False))
        _print_figures(console, fields, section)
        if compared := [row for row in section if row["verdict"] or row["verification"]]:
            say(console, f"against {baseline_text(compared)}", "dim")
            own = set(varying_keys(compared)) | {key for key in varying if key in SETTING}
            print_table(
                console,
                [fields[0], *setting_fields([key for key in varying if key in own])[1:], *SPEEDUP_FIGURES],
                compared,
            )
        say(console)
    _print_notes(console, rows, store)


def _print_figures(console: Console, fields: Sequence[Field], rows: Sequence[Row]) -> None:
    if rows[0]["benchmark"] == "collate":
        print_table(console, [*fields, *FIGURES, LOADER_FIGURES[2], STAGE_FIGURES[1]], rows)
        return
    loaded = [row for row in rows if row["loader_startup_s"] is not None]
    in_stages = [field.heading for field in STAGE_FIGURES if loaded]
    print_table(console, [*fields, *(field for field in FIGURES if field.heading not in in_stages)], rows)
    for title, figures in (("a step's stages", STAGE_FIGURES), ("the loader, for each batch", LOADER_FIGURES)):
        if any(field.text(row) for field in figures for row in loaded):
            say(console, title, "dim")
            print_table(console, [fields[0], *setting_fields(varying_paths(loaded))[1:], *figures], loaded)


def baseline_text(rows: Sequence[Row]) -> str:
    described = set()
    for row in rows:
        baseline = row["config"]["baseline"]
        keys = (*SETTING, "batch_size", "chunk_size")
        described.add(" ".join(f"{key}={setting_text(baseline[key])}" for key in keys if baseline[key]))
    return described.pop() if len(described) == 1 else "each row's baseline"


def failure_note(row: Row, store: Store) -> str:
    log = f"\n  log: {short_path(store.log_path(row['signature'], row['run_id']))}"
    return f"{row['status']}: {row['error']}" + (log if is_failure(row["status"]) else "")


def _print_notes(console: Console, rows: Sequence[Row], store: Store) -> None:
    notes = [note for note in causes_and_warnings(rows) if note.kind != Status.CANCELLED]
    for note in notes[:_MOST_NOTES]:
        text = f"warning: {note.message}" if note.kind == "warning" else failure_note(note.rows[0], store)
        say(console, f"{note.subject}: {text}")
    if len(notes) > _MOST_NOTES:
        say(console, f"{len(notes) - _MOST_NOTES} more are in the error and warnings columns.")


def print_plan(console: Console, rows: Sequence[Row]) -> None:
    """A line for each experiment."""
    experiments: dict[int, list[Row]] = {}
    for row in rows:
        experiments.setdefault(row["position"], []).append(row)
    first_rows = [own[0] for own in experiments.values()]
    fields = setting_fields(list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys(first_rows)])))
    suite = Field("benchmarks", lambda row: ",".join(r["benchmark"] for r in experiments[row["position"]]), False)
    print_table(console, [*fields, suite], first_rows)
