"""The results as CSV and JSON, and metric by metric."""

import csv
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from bench_runner.core.columns import COLUMNS, added_columns
from bench_runner.core.row import Row, value_of
from bench_runner.report.fields import main_and_varying_keys
from bench_runner.report.text import printable
from bench_runner.store.conditions import column_or_key
from bench_runner.store.differences import setting
from bench_runner.store.rows import Entry
from bench_runner.store.settings import ran_on
from bench_runner.store.swept import extra_columns

_METRIC_HEADINGS = ("Metric", "Average", "Deviation", "Min", "Max", "count")
_SINGLE_METRICS = (
    *("throughput", "realtime_factor", "peak_memory_bytes", "step_memory_bytes", "compile_s", "speedup"),
    *("loader_s", "compute_s", "compute_throughput", "loader_overhead", "loader_startup_s", "epoch_s"),
    *("loss", "sdr_db", "top1_accuracy", "miou", "energy_per_item_j", "flops_per_s"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Metric(NamedTuple):
    name: str
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    sample_count: int = 0


def write_json(rows: Sequence[Row], stream: TextIO, columns: Sequence[str]) -> None:
    names = _column_names(rows, columns)
    write_json_lines(stream, names, _cells(rows, names))


def write_csv(rows: Sequence[Row], stream: TextIO, columns: Sequence[str]) -> None:
    names = _column_names(rows, columns)
    write_csv_lines(stream, names, _cells(rows, names))


def _cells(rows: Sequence[Row], names: Sequence[str]) -> Iterator[list[Any]]:
    return ([column_or_key(row, name) for name in names] for row in rows)


WRITERS = {"csv": write_csv, "json": write_json}


def _column_names(rows: Sequence[Row], chosen: Sequence[str]) -> Sequence[str]:
    """The chosen columns, or else all. A count of FLOPs that is too low never comes without the column that says so."""
    if not chosen:
        return [*COLUMNS, *extra_columns(rows)]
    if {"flops", "flops_per_s"} & set(chosen) and any(row["flops_partial"] for row in rows):
        return list(dict.fromkeys([*chosen, "flops_partial"]))
    return chosen


def write_metrics(entries: Sequence[Entry], stream: TextIO) -> None:
    """Writes CSV with a line for each metric of each row."""
    keys = main_and_varying_keys([entry.row for entry in entries])
    headings = [*_METRIC_HEADINGS, "signature", "benchmark", "status", *keys, "host", "GPU"]
    write_csv_lines(stream, headings, (line for entry in entries for line in _metric_lines(entry, keys)))


def _metric_lines(entry: Entry, keys: Sequence[str]) -> list[list[Any]]:
    row = entry.row
    gpu = None
    if row["device"] and ran_on(row).is_accelerator:
        gpu = row["device_name"]
    settings = [setting(row, key) for key in keys]
    labels = [row["signature"], row["benchmark"], row["status"], *settings, row["hostname"], gpu]
    metrics = [*_stage_metrics(entry), *_telemetry_metrics(row), *_single_metrics(entry)]
    if not metrics:  # A failed row still gets a line.
        metrics = [_Metric("time_s")]
    return [[*metric, *labels] for metric in metrics]


def _stage_metrics(entry: Entry) -> Iterator[_Metric]:
    for stage in dict.fromkeys(stage for process in entry.samples for stage in process):
        if stage.startswith("paired"):
            continue
        seconds = [sample for process in entry.samples for sample in process.get(stage, ())]
        yield _Metric(
            name="time_s" if stage == "step" else f"{stage}_s",
            mean=statistics.fmean(seconds),
            std=statistics.stdev(seconds) if len(seconds) > 1 else None,
            min=min(seconds),
            max=max(seconds),
            sample_count=len(seconds),
        )


def _telemetry_metrics(row: Row) -> Iterator[_Metric]:
    for name, summary in (row["telemetry"] or {}).items():
        yield _Metric(
            name=name,
            mean=summary["mean"],
            std=summary["std"],
            min=summary["min"],
            max=summary["max"],
            sample_count=summary["count"],
        )


def _single_metrics(entry: Entry) -> Iterator[_Metric]:
    """The figures of which a row has one value, with those of plug-ins."""
    row = entry.row
    stage_columns = {f"{stage}_s" for process in entry.samples for stage in process}
    plugin_columns = [
        name
        for name, column in added_columns([row]).items()
        if column.kind in ("int", "float") and name not in stage_columns
    ]
    for name in (*_SINGLE_METRICS, *plugin_columns):
        value = value_of(row, name)
        if value is None:
            continue
        if name == "flops_per_s" and row["flops_partial"]:
            name += " (at least)"
        yield _Metric(name, mean=value, min=value, max=value, sample_count=1)


def write_json_lines(stream: TextIO, headings: Sequence[str], lines: Iterable[Iterable[Any]]) -> None:
    """Writes any values as a JSON list, with an object for each line."""
    json.dump([dict(zip(headings, line, strict=True)) for line in lines], stream, indent=1)
    stream.write("\n")


def write_csv_lines(stream: TextIO, headings: Sequence[str], lines: Iterable[Iterable[Any]]) -> None:
    """Writes any values as CSV that is safe to open in a spreadsheet."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, headings))
    writer.writerows(map(_csv_cell, line) for line in lines)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"))
    if not isinstance(value, str):
        return value
    if value.startswith(_FORMULA_STARTS):  # A spreadsheet would run it.
        return "'" + printable(value)
    return printable(value)
