"""Charts of a replay by the size of its calls."""

import math
from collections.abc import Callable, Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row, SizeFigures
from bench_runner.report.fields import size_range_text
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, Trace, axis, left_out, scatter

_BASELINE_LINE = {
    "type": "line",
    "xref": "paper",
    "x0": 0,
    "x1": 1,
    "y0": 1,
    "y1": 1,
    "line": {"dash": "dot", "width": 1},
}


def speedup_by_size(panel: Panel) -> Iterator[Chart]:
    paired = [row for row in panel.timed if any(sizes["speedup"] for sizes in row["by_size"] or ())]
    rows = sorted(paired, key=lambda row: -(row["speedup"] or 0))[: figure.MAX_SERIES]
    if not rows:
        return
    traces = _traces(panel, rows, lambda sizes: sizes["speedup"] or 0)
    most = max(1.0, *(speedup for trace in traces for speedup in trace["y"]))
    y_axis = axis("speed-up", ticksuffix="x", range=[0, 1.1 * most])
    layout = {"xaxis": _size_axis(), "yaxis": y_axis, "shapes": [_BASELINE_LINE], "showlegend": True}
    yield Chart(traces, layout, left_out(len(rows), len(paired), "{} fastest"))


def time_by_size(panel: Panel) -> Iterator[Chart]:
    """Where one pass spends its time. It is drawn where nothing was paired."""
    replayed = [row for row in panel.timed if row["by_size"]]
    rows = replayed[: figure.MAX_SERIES]
    if not rows or any(row["speedup"] for row in replayed):
        return
    unit, scale = figure.time_unit(max(row["call_p99_s"] or 0 for row in rows))
    traces = _traces(panel, rows, lambda sizes: scale * sizes["time_s"] / sizes["calls"])
    layout = {"xaxis": _size_axis(), "yaxis": axis(f"time of a call ({unit})", rangemode="tozero")}
    yield Chart(traces, layout, left_out(len(rows), len(replayed), "first {}"))


def _size_axis() -> dict[str, object]:
    return axis("values in a call's largest tensor", type="log", dtick="D2", tickformat="~s")


def _traces(panel: Panel, rows: Sequence[Row], value_of: Callable[[SizeFigures], float]) -> list[Trace]:
    """Returns a line for each row, with a point in the middle of each range of sizes."""
    traces = []
    for number, row in enumerate(rows):
        by_size = row["by_size"] or []
        middles = [math.sqrt(max(1, sizes["from_size"]) * max(1, sizes["to_size"])) for sizes in by_size]
        hovers = [panel.hover(row, *_describe(sizes)) for sizes in by_size]
        traces.append(scatter(number, panel.label(row), x=middles, y=list(map(value_of, by_size)), hovertext=hovers))
    return traces


def _describe(sizes: SizeFigures) -> Iterator[str]:
    yield f"{units.counted(sizes['calls'], 'call')} of {size_range_text(sizes)} values, such as {sizes['shape']}"
    yield f"{units.seconds(sizes['time_s'] / sizes['calls'])} a call"
    if sizes["speedup"]:
        yield f"{sizes['speedup']:.2f}x"
