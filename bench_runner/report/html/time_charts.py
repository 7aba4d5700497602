"""Charts over time: telemetry within a run, and a signature's runs."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, errors, left_out, styled, text
from bench_runner.report.text import setting_text
from bench_runner.status import Status
from bench_runner.store.differences import setting, varying_paths

_METRICS = (
    ("gpu_utilization_percent", "GPU (%)", 1),
    ("gpu_memory_used_bytes", "used (GiB)", 2**-30),
    ("gpu_power_w", "power (W)", 1),
    ("gpu_temperature_c", "heat (°C)", 1),
    ("gpu_clock_mhz", "clock (MHz)", 1),
    ("cpu_load_percent", "CPU (%)", 1),
    ("io_wait_percent", "I/O wait (%)", 1),
)
_GAP_S = 0.6  # Readings further apart than this are of two processes.
_MOST_READINGS = 2000


def _reading_count(row: Row) -> int:
    return max((own["count"] for own in (row["telemetry"] or {}).values()), default=0)


def telemetry(panel: Panel) -> Iterator[Chart]:
    watched = [row for row in panel.rows if _reading_count(row) > 1]
    watched.sort(key=lambda row: (not (row["throttled"] or row["gpu_shared"]), -_reading_count(row)))
    rows = watched[: figure.MOST_SERIES]
    series = [panel.telemetry(row) for row in rows]
    metrics = [metric for metric in _METRICS if any(value for own in series for _, value in own.get(metric[0], ()))]
    if not metrics:
        return
    traces: list[figure.Trace] = []
    layout: dict[str, Any] = {"grid": {"rows": len(metrics), "columns": 1}, "height": 150 + 110 * len(metrics)}
    for place, (metric, name, scale) in enumerate(metrics):
        suffix = str(place + 1) if place else ""
        layout[f"yaxis{suffix}"] = axis(name, rangemode="tozero")
        for number, (row, own) in enumerate(zip(rows, series, strict=True)):
            points = _with_gaps(own.get(metric, [])[:_MOST_READINGS])
            line: figure.Trace = styled(number, panel.label(row)) | {"yaxis": f"y{suffix}", "hoverinfo": "y+name"}
            line["marker"]["size"] = 4
            values = {"x": [x for x, _ in points], "y": [y and y * scale for _, y in points]}
            traces.append(line | values | {"legendgroup": str(number), "showlegend": not place})
    layout["xaxis"] = axis("seconds from the benchmark's start")
    yield Chart(traces, layout, left_out(len(rows), len(watched), "{} flagged or longest"))


def _with_gaps(readings: list[list[float]]) -> list[tuple[float, float | None]]:
    points: list[tuple[float, float | None]] = [(x, y) for x, y in readings[:1]]
    for (before, _), (x, y) in pairwise(readings):
        points += [(x, None), (x, y)] if x - before > _GAP_S else [(x, y)]
    return points


def history(panel: Panel) -> Iterator[Chart]:
    """The one chart that sets kinds of device side by side, each as a line of its own."""
    lines: dict[tuple[str, str], list[Row]] = {}
    main_keys = [key for key in panel.varying if "." not in key]
    for signature, own in {row["signature"]: row for row in panel.rows}.items():
        runs = [r for r in panel.history(signature) if r["benchmark"] == panel.benchmark and r["status"] == Status.OK]
        if len(runs) > 1:
            name, paths = f"{signature[:6]} {panel.label(own, among=main_keys)}", varying_paths(runs)
            for run in runs:
                label = " ".join([name, *(setting_text(setting(run, key)) for key in paths)])
                lines.setdefault((label, run["device_name"]), []).append(run)
    shown = sorted(lines.items(), key=lambda pair: -len(pair[1]))[: figure.MOST_SERIES]
    if not shown:
        return
    unit, scale = figure.time_unit(max(run["time_s"] for _, runs in shown for run in runs))
    traces, has_kinds = [], len({device for _, device in lines}) > 1
    for number, ((label, device), runs) in enumerate(shown):
        values, lows, highs = (
            [run[c] and run[c] * scale for run in runs] for c in ("time_s", "time_low_s", "time_high_s")
        )
        points = {
            "x": [run["started_at"][:23] for run in runs],
            "y": values,
            "hovertext": list(map(_describe_run, runs)),
        }
        traces.append(
            styled(number, f"{label} on {device}" if has_kinds else label)
            | points
            | {"error_y": errors(values, lows, highs)}
        )
    layout = {
        "xaxis": axis("started (UTC)", type="date"),
        "yaxis": axis(f"time of a step ({unit})", rangemode="tozero"),
    }
    yield Chart(traces, layout, left_out(len(shown), len(lines), "{} most often run"))


def _describe_run(run: Row) -> str:
    lines = [
        units.seconds(run["time_s"]),
        f"{run['device_name']} in {run['hostname']}",
        f"torch {run['torch_version']}",
    ]
    return "<br>".join(map(text, [*lines, *([f"commit {run['git_commit'][:8]}"] if run["git_commit"] else [])]))
