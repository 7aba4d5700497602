"""The results as CSV, JSON and Markdown, and metric by metric."""

import csv
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from bench_runner.core.columns import COLUMNS, added_columns
from bench_runner.core.row import Row
from bench_runner.report.fields import all_fields, column_field
from bench_runner.report.markdown import table_lines
from bench_runner.report.text import printable
from bench_runner.store.differences import MAIN_SETTINGS, setting, varying_keys
from bench_runner.store.rows import Entry
from bench_runner.store.selection import value_of
from bench_runner.store.settings import ran_on
from bench_runner.store.swept import extra_columns

_STATISTICS = ("Metric", "Average", "Deviation", "Min", "Max", "count")
_SINGLE_METRICS = (
    *("throughput", "realtime_factor", "peak_memory_bytes", "step_memory_bytes", "compile_s", "speedup"),
    *("loader_s", "compute_s", "compute_throughput", "loader_overhead", "loader_startup_s", "epoch_s"),
    *("loss", "sdr_db", "top1_accuracy", "miou", "energy_per_item_j", "flops_per_s"),
)


def _column_names(rows: Sequence[Row], chosen: Sequence[str]) -> Sequence[str]:
    """A count of FLOPs that is too low never comes without the column that says so."""
    if not chosen:
        return [*COLUMNS, *extra_columns(rows)]
    if {"flops", "flops_per_s"} & set(chosen) and any(row["flops_partial"] for row in rows):
        return list(dict.fromkeys([*chosen, "flops_partial"]))
    return chosen


def write_json(rows: Sequence[Row], stream: TextIO, columns: Sequence[str]) -> None:
    names = _column_names(rows, columns)
    json.dump([{name: value_of(row, name) for name in names} for row in rows], stream, indent=1)
    stream.write("\n")


def write_csv(rows: Sequence[Row], stream: TextIO, columns: Sequence[str]) -> None:
    names = _column_names(rows, columns)
    _write_lines(stream, names, ([value_of(row, name) for name in names] for row in rows))


def write_metrics(entries: Sequence[Entry], stream: TextIO) -> None:
    """CSV with a line for each metric of each row."""
    keys = list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys([entry.row for entry in entries])]))

    def lines(entry: Entry) -> Iterator[list[Any]]:
        row = entry.row
        gpu = row["device_name"] if row["device"] and ran_on(row).is_accelerator else None
        about = [
            row["signature"],
            row["benchmark"],
            row["status"],
            *(setting(row, key) for key in keys),
            row["hostname"],
            gpu,
        ]
        yield from ([*figures, *about] for figures in list(_metrics(entry)) or [("time_s", None, None, None, None, 0)])

    headings = [*_STATISTICS, "signature", "benchmark", "status", *keys, "host", "GPU"]
    _write_lines(stream, headings, (line for entry in entries for line in lines(entry)))


def _metrics(entry: Entry) -> Iterator[tuple[Any, ...]]:
    for stage in dict.fromkeys(
        stage for process in entry.samples for stage in process if not stage.startswith("paired")
    ):
        seconds = [sample for process in entry.samples for sample in process.get(stage, ())]
        deviation = statistics.stdev(seconds) if len(seconds) > 1 else None
        name = "time_s" if stage == "step" else f"{stage}_s"
        yield name, statistics.fmean(seconds), deviation, min(seconds), max(seconds), len(seconds)
    for name, own in (entry.row["telemetry"] or {}).items():
        yield name, *(own[key] for key in ("mean", "std", "min", "max", "count"))
    added = [name for name, column in added_columns([entry.row]).items() if column.kind in ("int", "float")]
    of_stages = {f"{stage}_s" for process in entry.samples for stage in process}
    for name in (*_SINGLE_METRICS, *(name for name in added if name not in of_stages)):
        if (value := entry.row.get(name)) is not None:
            is_partial = name == "flops_per_s" and entry.row["flops_partial"]
            yield f"{name} (at least)" if is_partial else name, value, None, value, value, 1


def _write_lines(stream: TextIO, headings: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_as_cell, headings))
    writer.writerows(map(_as_cell, line) for line in lines)


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"))
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(("=", "+", "-", "@", "\t", "\r")) + printable(value)


def write_markdown(rows: Sequence[Row], stream: TextIO, columns: Sequence[str]) -> None:
    fields = [column_field(name, rows) for name in columns] or [
        f for f in all_fields(rows) if any(f.text(row) for row in rows)
    ]
    stream.writelines(f"{line}\n" for line in table_lines(fields, rows))


WRITERS = {"csv": write_csv, "json": write_json, "markdown": write_markdown}
