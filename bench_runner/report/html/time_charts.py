"""Charts over time: telemetry within a run, and a signature's runs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import (
    Chart,
    Layout,
    Panel,
    Trace,
    axis,
    axis_suffix,
    error_bars,
    hover_text,
    left_out,
    scatter,
)
from bench_runner.report.study import RUN, VERSIONS
from bench_runner.report.text import setting_text
from bench_runner.status import Status
from bench_runner.store.differences import setting, varying_paths


class _Metric(NamedTuple):
    column: str
    title: str
    scale: float = 1


_METRICS = (
    _Metric("gpu_utilization_percent", "GPU (%)"),
    _Metric("gpu_memory_used_bytes", "used (GiB)", 2**-30),
    _Metric("gpu_power_w", "power (W)"),
    _Metric("gpu_temperature_c", "heat (°C)"),
    _Metric("gpu_clock_mhz", "clock (MHz)"),
    _Metric("cpu_load_percent", "CPU (%)"),
    _Metric("io_wait_percent", "I/O wait (%)"),
)
_GAP_S = 0.6  # Readings further apart than this are of two processes.
_MAX_READINGS = 2000


def telemetry(panel: Panel) -> Iterator[Chart]:
    """One chart, with a subplot for each metric that is not always zero and a line for each row."""
    watched = sorted((row for row in panel.rows if _reading_count(row) > 1), key=_flagged_first_then_longest)
    rows = watched[: figure.MAX_SERIES]

    def readings(row: Row, metric: _Metric) -> list[list[float]]:
        return panel.telemetry(row).get(metric.column, [])

    metrics = [metric for metric in _METRICS if any(value for row in rows for _, value in readings(row, metric))]
    if not metrics:
        return
    traces = []
    layout: Layout = {"grid": {"rows": len(metrics), "columns": 1}, "height": 150 + 110 * len(metrics)}
    for subplot, metric in enumerate(metrics):
        layout[f"yaxis{axis_suffix(subplot)}"] = axis(metric.title, rangemode="tozero")
        for number, row in enumerate(rows):
            points = _with_gaps(readings(row, metric)[:_MAX_READINGS])
            trace = scatter(
                number,
                panel.label(row),
                yaxis=f"y{axis_suffix(subplot)}",
                hoverinfo="y+name",
                x=[time_s for time_s, _ in points],
                y=[value and value * metric.scale for _, value in points],
                legendgroup=str(number),
                showlegend=subplot == 0,
            )
            trace["marker"]["size"] = 4
            traces.append(trace)
    layout["xaxis"] = axis("seconds from the benchmark's start")
    yield Chart(traces, layout, left_out(len(rows), len(watched), "{} flagged or longest"))


def _reading_count(row: Row) -> int:
    return max((summary["count"] for summary in (row["telemetry"] or {}).values()), default=0)


def _flagged_first_then_longest(row: Row) -> tuple[bool, int]:
    is_flagged = row["throttled"] or row["gpu_shared"]
    return not is_flagged, -_reading_count(row)


def _with_gaps(readings: list[list[float]]) -> list[tuple[float, float | None]]:
    """The readings as points, with a None that breaks the line between two processes."""
    points: list[tuple[float, float | None]] = [(time_s, value) for time_s, value in readings[:1]]
    for (previous_s, _), (time_s, value) in pairwise(readings):
        if time_s - previous_s > _GAP_S:
            points.append((time_s, None))
        points.append((time_s, value))
    return points


def history(panel: Panel) -> Iterator[Chart]:
    """The times of every run of the panel's signatures. Only this chart has several kinds of device, a line each."""
    lines = _runs_by_label_and_device(panel)
    shown = sorted(lines, key=lambda line: -len(lines[line]))[: figure.MAX_SERIES]
    if not shown:
        return
    unit, scale = figure.time_unit(max(run["time_s"] for line in shown for run in lines[line]))
    has_several_devices = len({device for _, device in lines}) > 1
    traces = []
    for number, (label, device) in enumerate(shown):
        name = f"{label} on {device}" if has_several_devices else label
        traces.append(_history_trace(number, name, lines[label, device], scale))
    layout = {
        "xaxis": axis("started (UTC)", type="date"),
        "yaxis": axis(f"time of a step ({unit})", rangemode="tozero"),
    }
    yield Chart(traces, layout, left_out(len(shown), len(lines), "{} most often run"))


def _runs_by_label_and_device(panel: Panel) -> dict[tuple[str, str], list[Row]]:
    lines: dict[tuple[str, str], list[Row]] = {}
    main_keys = [key for key in panel.varying if "." not in key and key not in (RUN, *VERSIONS)]
    for signature, row in {row["signature"]: row for row in panel.rows}.items():
        runs = [
            run
            for run in panel.history(signature)
            if run["benchmark"] == panel.benchmark and run["status"] == Status.OK
        ]
        if len(runs) < 2:
            continue
        name = f"{signature[:6]} {panel.label(row, among=main_keys)}"
        path_keys = varying_paths(runs)
        for run in runs:
            label = " ".join([name, *(setting_text(setting(run, key)) for key in path_keys)])
            lines.setdefault((label, run["device_name"]), []).append(run)
    return lines


def _history_trace(number: int, name: str, runs: Sequence[Row], scale: float) -> Trace:
    times = [run["time_s"] * scale for run in runs]
    lows = [run["time_low_s"] and run["time_low_s"] * scale for run in runs]
    highs = [run["time_high_s"] and run["time_high_s"] * scale for run in runs]
    return scatter(
        number,
        name,
        x=[run["started_at"][:23] for run in runs],  # without the time zone
        y=times,
        hovertext=[_describe_run(run) for run in runs],
        error_y=error_bars(times, lows, highs),
    )


def _describe_run(run: Row) -> str:
    lines = [
        units.seconds(run["time_s"]),
        f"{run['device_name']} in {run['hostname']}",
        f"torch {run['torch_version']}",
    ]
    if run["git_commit"]:
        lines.append(f"commit {run['git_commit'][:8]}")
    return hover_text(lines)
