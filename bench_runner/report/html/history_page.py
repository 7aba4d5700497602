"""A signature's history as a page of charts."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench_runner.comparing.versions import Version, versions
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.report.comparisons import ratio_text
from bench_runner.report.history import DRIFTS, label_of
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Layout, Trace, axis, axis_suffix, error_bars, escaped, hover_text, scatter
from bench_runner.report.html.template import write_page

_MAX_TICKS = 40
_RATIO_TITLE = "paired ratio (99%)"


def write_history_page(lines: Sequence[Figures], path: Path) -> None:
    """Writes a page with a chart for each benchmark and kind of device."""
    sections = versions(lines)
    titles = [f"{benchmark} on {device}" if device else benchmark for benchmark, device in sections]
    charts = [_chart(history) for history in sections.values()]
    title = f"History of {lines[0]['signature']}"
    note = f"{DRIFTS} The bars of times and peaks reach from the least to the most that was measured."
    write_page(path, "charts.html", charts, title=title, titles=titles, note=note, captions=[])


def _chart(history: Sequence[Version]) -> dict[str, Any]:
    """Subplots of the time, the paired ratio and the peak over the versions. An empty one is left out."""
    time_unit, time_scale = figure.time_unit(max(version.median("time_s") or 0 for version in history))
    size_unit, size_scale = figure.size_unit(max(version.median("peak_memory_bytes") or 0 for version in history))
    points_by_title = {
        f"a step ({time_unit})": _medians(history, "time_s", time_scale, units.seconds),
        _RATIO_TITLE: _paired_ratios(history),
        f"peak ({size_unit})": _medians(history, "peak_memory_bytes", size_scale, lambda size: units.size(int(size))),
    }
    titles = [title for title, points in points_by_title.items() if points["x"]]
    layout: Layout = {
        "grid": {"rows": len(titles), "columns": 1},
        "height": 120 + 170 * len(titles),
        "xaxis": _versions_axis(history),
    }
    traces = []
    for subplot, title in enumerate(titles):
        suffix = axis_suffix(subplot)
        if title == _RATIO_TITLE:
            layout[f"yaxis{suffix}"] = axis(title)
            line_at_one = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "yref": f"y{suffix}", "y0": 1, "y1": 1}
            layout["shapes"] = [line_at_one | {"line": {"color": figure.GREY, "width": 1, "dash": "dot"}}]
        else:
            layout[f"yaxis{suffix}"] = axis(title, rangemode="tozero")
        traces.append(scatter(subplot, title, **points_by_title[title], yaxis=f"y{suffix}"))
    return {"traces": traces, "layout": layout}


def _versions_axis(history: Sequence[Version]) -> dict[str, Any]:
    has_several_torches = len({version.lines[0]["torch_version"] for version in history}) > 1
    ticks = list(range(0, len(history), math.ceil(len(history) / _MAX_TICKS)))
    labels = []
    for index in ticks:
        label = label_of(history[index])
        if has_several_torches:
            label += f" {history[index].lines[0]['torch_version']}"
        labels.append(escaped(label))
    return axis("", tickvals=ticks, ticktext=labels, range=[-0.5, len(history) - 0.5])


def _medians(history: Sequence[Version], column: str, scale: float, spell: Callable[[float], str]) -> Trace:
    """Each version's median, with a bar from its least value to its greatest."""
    medians = {}
    for index, version in enumerate(history):
        median = version.median(column)
        if median is not None:
            medians[index] = median
    values = [median * scale for median in medians.values()]
    lows = [min(history[index].values(column)) * scale for index in medians]
    highs = [max(history[index].values(column)) * scale for index in medians]
    return {
        "x": list(medians),
        "y": values,
        "error_y": error_bars(values, lows, highs),
        "hovertext": [_hover(history[index], spell(median)) for index, median in medians.items()],
    }


def _paired_ratios(history: Sequence[Version]) -> Trace:
    paired = {index: version.paired for index, version in enumerate(history) if version.paired}
    ratios = [line["ratio"] for line in paired.values()]
    lows = [line["ratio_low"] for line in paired.values()]
    highs = [line["ratio_high"] for line in paired.values()]
    hovers = [_hover(history[index], f"{ratio_text(line)} against {line['against']}") for index, line in paired.items()]
    return {
        "x": list(paired),
        "y": ratios,
        "error_y": error_bars(ratios, lows, highs),
        "hovertext": hovers,
        "mode": "markers",
    }


def _hover(version: Version, figure_text: str) -> str:
    last = version.lines[-1]
    torch = f"torch {last['torch_version']}" if last["torch_version"] else None
    runs = units.counted(len(version.lines), "run")
    return hover_text([label_of(version), last["subject"], torch, figure_text, runs])
