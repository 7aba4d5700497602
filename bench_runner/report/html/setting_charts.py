"""Charts with a line or a point for each row: speed-ups, stages, operators and quality."""

from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row, value_of
from bench_runner.report.fields import speedup_text
from bench_runner.report.html import figure
from bench_runner.report.html.figure import (
    Chart,
    Panel,
    Trace,
    axis,
    bars,
    error_bars,
    left_out,
    rows_axis,
    scatter,
)
from bench_runner.report.study import Study
from bench_runner.status import Status
from bench_runner.tuning.advice import is_trusted

_STAGES = (
    ("data wait", "data_wait_s", figure.RED),
    ("transfer", "transfer_s", figure.ORANGE),
    ("augment", "augment_s", figure.YELLOW),
    ("forward", "forward_s", figure.SKY),
    ("backward", "backward_s", figure.BLUE),
    ("optimizer", "optimizer_s", figure.GREY),
    ("other", "other_s", figure.GREEN),
)
_VERIFIED = "verified"
_NOT_TRUSTED = "unverified or lossy"
_WRONG_OUTPUT = "wrong output"
_MARKERS = {
    _VERIFIED: {"color": figure.BLUE, "symbol": "circle", "size": 10},
    _NOT_TRUSTED: {"color": figure.ORANGE, "symbol": "diamond-open", "size": 10},
    _WRONG_OUTPUT: {"color": figure.RED, "symbol": "x", "size": 10},
}
_BASELINE_LINE = {
    "type": "line",
    "x0": 1,
    "x1": 1,
    "yref": "paper",
    "y0": 0,
    "y1": 1,
    "line": {"dash": "dot", "width": 1},
}
# Each score's column, its axis title, and the factor to that unit.
_SCORES = (("sdr_db", "SDR (dB)", 1), ("top1_accuracy", "top-1 accuracy (%)", 100), ("miou", "mIoU (%)", 100))
_MAX_PROFILES = 3
_MAX_OPERATORS = 10


def speedups(panel: Panel) -> Iterator[Chart]:
    paired = sorted((row for row in panel.rows if row["speedup"]), key=_speedup, reverse=True)
    rows = paired[: figure.MAX_BARS]
    if not rows:
        return
    checks = {_check_of(row) for row in rows}
    traces = [_speedup_trace(panel, rows, check) for check in _MARKERS if check in checks]
    # The axis goes by the estimates, since the interval of two or three noisy pairs can be hundreds of times as wide.
    right_ends = [min(row["speedup_high"] or _speedup(row), 1.5 * _speedup(row)) for row in rows]
    x_axis = axis("speed-up", ticksuffix="x", range=[0, 1.1 * max(1.0, *right_ends)])
    keys = list(dict.fromkeys(["precision", "optimize", *Study(rows).keys]))
    layout = {"xaxis": x_axis, "shapes": [_BASELINE_LINE]} | rows_axis([panel.label(row, among=keys) for row in rows])
    yield Chart(traces, layout, left_out(len(rows), len(paired), "{} largest"))


def _speedup(row: Row) -> float:
    assert row["speedup"] is not None
    return row["speedup"]


def _check_of(row: Row) -> str:
    if row["status"] == Status.MISMATCH:
        return _WRONG_OUTPUT
    return _VERIFIED if is_trusted(row) else _NOT_TRUSTED


def _speedup_trace(panel: Panel, chart_rows: Sequence[Row], check: str) -> Trace:
    """The points of those rows whose check ended in this way."""
    lines = [line for line, row in enumerate(chart_rows) if _check_of(row) == check]
    rows = [chart_rows[line] for line in lines]
    values = [_speedup(row) for row in rows]
    hovers = [
        panel.hover(row, f"{speedup_text(row)}, {row['verdict']}", f"check: {row['verification'] or 'off'}")
        for row in rows
    ]
    intervals = error_bars(values, [row["speedup_low"] for row in rows], [row["speedup_high"] for row in rows])
    return scatter(
        0, check, mode="markers", marker=_MARKERS[check], hovertext=hovers, x=values, y=lines, error_x=intervals
    )


def stages(panel: Panel) -> Iterator[Chart]:
    staged = [row for row in panel.timed if row["forward_s"] is not None]
    rows = staged[: figure.MAX_BARS]
    if not rows:
        return
    unit, scale = figure.time_unit(max(row["time_s"] for row in rows))
    traces = []
    for name, column, colour in _STAGES:
        if any(value_of(row, column) is not None for row in rows):
            times_s = [value_of(row, column) or 0 for row in rows]
            hovers = [
                panel.hover(row, f"{name}: {units.seconds(time_s)}") for row, time_s in zip(rows, times_s, strict=True)
            ]
            traces.append(bars([time_s * scale for time_s in times_s], hovers, colour, name=name))
    layout = rows_axis([panel.label(row) for row in rows])
    layout |= {"xaxis": axis(f"time in a step ({unit})"), "barmode": "stack"}
    yield Chart(traces, layout, left_out(len(rows), len(staged), "first {}"))


def operators(panel: Panel) -> Iterator[Chart]:
    """One chart of the slowest operators, with a bar for each of the first profiles."""
    profiled = [row for row in panel.rows if row["top_operators"]]
    rows = profiled[:_MAX_PROFILES]
    if not rows:
        return
    costs = sorted((cost for row in rows for cost in row["top_operators"]), key=lambda cost: -cost["time_s"])
    names = list(dict.fromkeys(cost["name"] for cost in costs))[:_MAX_OPERATORS]
    unit, scale = figure.time_unit(costs[0]["time_s"])
    traces = []
    for row, colour in zip(rows, figure.COLOURS, strict=False):
        own = [cost for cost in row["top_operators"] if cost["name"] in names]
        hovers = [panel.hover(row, units.seconds(cost["time_s"]), units.size(cost["allocated_bytes"])) for cost in own]
        lines = [names.index(cost["name"]) for cost in own]
        times = [cost["time_s"] * scale for cost in own]
        traces.append(bars(times, hovers, colour, y=lines, name=figure.wrapped(panel.label(row), 44)))
    layout = rows_axis([name.removeprefix("aten::") for name in names])
    layout |= {"xaxis": axis(f"own time in a step ({unit})")}
    yield Chart(traces, layout, left_out(len(rows), len(profiled), "first {}"))


def quality(panel: Panel) -> Iterator[Chart]:
    """For each kind of score, a chart of it against the time that the data set took."""
    for column, name, factor in _SCORES:
        scored = [row for row in panel.timed if value_of(row, column) is not None]
        if len(scored) < 2:
            continue
        unit, scale = figure.time_unit(max(map(_validation_s, scored)))
        best = sorted(scored, key=lambda row: -value_of(row, column))[: figure.MAX_SERIES]
        traces = []
        for number, row in enumerate(best):
            score = value_of(row, column) * factor
            hover = panel.hover(row, f"{name}: {score:.2f}")
            time = _validation_s(row) * scale
            traces.append(scatter(number, panel.label(row), mode="markers", x=[time], y=[score], hovertext=[hover]))
        layout = {"xaxis": axis(f"time for the data set ({unit})", rangemode="tozero"), "yaxis": axis(name)}
        yield Chart(traces, layout, left_out(len(best), len(scored), "{} best"))


def _validation_s(row: Row) -> float:
    return row["validation_s"] or 0.0
