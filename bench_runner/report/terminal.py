"""The results as tables for a terminal: one for each model, benchmark and kind of device."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench_runner import units
from bench_runner.experiment.groups import place_of
from bench_runner.experiment.keys import SETTING
from bench_runner.report.text import printable, setting_text, short_path
from bench_runner.results.differences import MAIN_SETTINGS, settings_of, varying_keys
from bench_runner.results.store import Store
from bench_runner.results.table import Row
from bench_runner.status import Status, is_failure

_HEADINGS = {"batch_size": "batch", "chunk_size": "chunk"}
_MODEL_NAMES = ("model.name", "model.type", "model.config", "model.sig", "model.checkpoint")
_MOST_NOTES = 20


@dataclass(frozen=True)
class Field:
    heading: str
    text: Callable[[Row], str]
    is_number: bool = True


def figure(heading: str, column: str, spell: Callable[[Any], str]) -> Field:
    return Field(heading, lambda row: "" if row[column] is None else spell(row[column]))


def half_width(row: Row) -> str:
    if row["time_low_s"] is None:
        return ""
    share = (row["time_high_s"] - row["time_low_s"]) / 2 / row["time_s"]
    return f"±{share:.1%}" if share < 0.0995 else f"±{share:.0%}"


def speedup_text(row: Row) -> str:
    if row["speedup"] is None:
        return ""
    interval = f" ({row['speedup_low']:.2f}-{row['speedup_high']:.2f})" if row["speedup_low"] else ""
    return f"{row['speedup']:.2f}x{interval}"


FIGURES = (
    figure("time", "time_s", units.seconds),
    Field("95%", half_width),
    figure("forward", "forward_s", units.seconds),
    figure("backward", "backward_s", units.seconds),
    figure("update", "optimizer_s", units.seconds),
    figure("items/s", "throughput", units.rate),
    figure("real time", "realtime_factor", lambda factor: units.rate(factor) + "x"),
    figure("memory", "peak_memory_bytes", units.size),
    figure("step", "step_memory_bytes", units.size),
    figure("limit", "time_margin_s", lambda s: f"{'met' if s >= 0 else 'missed'} by {units.seconds(abs(s))}"),
    figure("compile", "compile_s", units.seconds),
    figure("scaling", "scaling_efficiency", "{:.0%}".format),
    figure("loss", "loss", "{:.4g}".format),
    figure("SDR", "sdr_db", "{:.2f} dB".format),
    figure("top-1", "top1_accuracy", "{:.2%}".format),
    figure("mIoU", "miou", "{:.2%}".format),
    figure("quantized", "quantized_size_bytes", units.size),
)
STAGE_FIGURES = tuple(
    figure(heading, f"{stage}_s", units.seconds)
    for heading, stage in (
        ("data wait", "data_wait"),
        ("transfer",) * 2,
        ("augment",) * 2,
        ("forward",) * 2,
        ("backward",) * 2,
        ("update", "optimizer"),
    )
)
LOADER_FIGURES = (
    *(figure(stage, f"{stage}_s", units.seconds) for stage in ("read", "transform", "collate")),
    figure("start-up", "loader_startup_s", units.seconds),
    figure("alone", "loader_s", units.seconds),
    figure("overhead", "loader_overhead", "{:.0%}".format),
    Field(
        "epoch",
        lambda row: (
            ""
            if row["epoch_s"] is None
            else units.seconds(row["epoch_s"]) + " (projected)" * (row["epoch_kind"] == "projected")
        ),
    ),
)
SPEEDUP_FIGURES = (
    Field("speed-up (99%)", speedup_text),
    figure("verdict", "verdict", str),
    figure("time saved", "improvement_percent", "{:.1f}%".format),
    figure("memory saved", "memory_saved_bytes", units.size),
    figure("error", "relative_error", "{:.1e}".format),
    figure("check", "verification", str),
    figure("pays after", "break_even_steps", "{:,} steps".format),
)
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
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


def say(console: Console, text: str = "", style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def status_style(status: str | None) -> str:
    return "" if status is None or status == Status.OK else "red" if is_failure(status) else "yellow"


def print_table(console: Console, fields: Sequence[Field], rows: Sequence[Row]) -> None:
    """Leaves out empty columns. A table that is still too wide runs past the edge: no figure is cut."""
    columns = [(field, [printable(field.text(row)) for row in rows]) for field in fields]
    columns = [(field, cells) for field, cells in columns if any(cells)]

    def width() -> int:
        return sum(max(Text(cell).cell_len for cell in (field.heading, *cells)) + 2 for field, cells in columns) - 2

    for headings in _DISPENSABLE:
        if width() > console.width:
            columns = [(field, cells) for field, cells in columns if field.heading not in headings]
    table = Table(box=None, pad_edge=False, header_style="dim", width=width())
    for field, _ in columns:
        table.add_column(Text(field.heading), justify="right" if field.is_number else "left", no_wrap=True)
    for number, row in enumerate(rows):
        style = status_style(row.get("status"))
        table.add_row(*(Text(cells[number]) for _, cells in columns), style=style)
    console.print(table, crop=False, width=max(width(), console.width))


def setting_fields(varying: Sequence[str]) -> list[Field]:
    def field(key: str) -> Field:
        def text(row: Row) -> str:
            value = settings_of(row).get(key)
            return "" if value is None else setting_text(value)

        heading = _HEADINGS.get(key) or re.sub(r"^(model\.kwargs|suite|launcher|data)\.", "", key)
        return Field(heading, text, is_number=key in _HEADINGS)

    return [Field("signature", lambda row: row["signature"], False), *map(field, varying)]


def print_results(console: Console, rows: Sequence[Row], store: Store, with_history: bool = False) -> None:
    sections: dict[tuple[str, str, str | None], list[Row]] = {}
    found_at: dict[str, set[str]] = {}
    for row in rows:
        found_at.setdefault(place_of(row["config"]), set()).update(filter(None, [row["device_name"]]))
    for row in rows:  # One that never ran stands with those that were bound for the same place.
        likely = found_at[place_of(row["config"])]
        device = row["device_name"] or (next(iter(likely)) if len(likely) == 1 else None)
        sections.setdefault((row["model"], row["benchmark"], device), []).append(row)
    for (model, benchmark, device), section in sections.items():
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
            print_table(console, [fields[0], *figures], loaded)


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
    """Causes and warnings, each once."""
    noted: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["status"] not in (Status.OK, Status.CANCELLED):
            noted.setdefault((row["status"], row["error"]), []).append(row)
        for warning in (row["warnings"] or "").splitlines():
            noted.setdefault(("warning", warning), []).append(row)
    for (kind, message), affected in list(noted.items())[:_MOST_NOTES]:
        first = affected[0]
        others = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
        note = f"warning: {message}" if kind == "warning" else failure_note(first, store)
        say(console, f"{first['signature']} {first['benchmark']}{others}: {note}")
    if len(noted) > _MOST_NOTES:
        say(console, f"{len(noted) - _MOST_NOTES} more are in the error and warnings columns.")


def print_plan(console: Console, rows: Sequence[Row]) -> None:
    """A line for each experiment."""
    experiments: dict[int, list[Row]] = {}
    for row in rows:
        experiments.setdefault(row["position"], []).append(row)
    first_rows = [own[0] for own in experiments.values()]
    fields = setting_fields(list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys(first_rows)])))
    suite = Field("benchmarks", lambda row: ",".join(r["benchmark"] for r in experiments[row["position"]]), False)
    print_table(console, [*fields, suite], first_rows)
