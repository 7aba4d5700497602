"""Charts over batch and chunk size: throughput, the Pareto front of speed and memory, and what fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.core import units
from bench_runner.core.row import Row, value_of
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, Trace, axis, error_bars, escaped, left_out, rows_axis, scatter
from bench_runner.status import Status
from bench_runner.store.settings import benchmark_of
from bench_runner.tuning.advice import is_trusted, work_rate

_SIZE_TITLES = {"batch_size": "batch size", "chunk_size": "chunk size"}
_MAX_POINTS = 1500
_MAX_SIZES = 60
_MAX_LABELLED_SIZES = 8
_FIT_COLOURS = {"fits": "#bfe0f5", "out of memory": figure.ORANGE, "no answer": "#d9d9d9"}


@dataclass(frozen=True)
class _Speed:
    """The measure of speed that a chart uses."""

    unit: str
    of: Callable[[Row], float]

    def text(self, row: Row) -> str:
        return f"{units.rate(self.of(row))} {self.unit}"

    def at_time(self, row: Row, time_s: float | None) -> float | None:
        """The row's speed if its step took this long."""
        return time_s and self.of(row) * row["time_s"] / time_s


def _speed_for(rows: Sequence[Row], across_chunks: bool) -> _Speed:
    if rows[0]["realtime_factor"]:
        return _Speed("seconds of audio a second", lambda row: row["realtime_factor"] or 0.0)
    if across_chunks:  # Items of two chunk sizes are not the same amount of work.
        return _Speed("million input values a second", lambda row: work_rate(row) / 1e6)
    return _Speed("items a second", lambda row: row["throughput"])


def _size_of(row: Row, key: str) -> str:
    return str(value_of(row, key))


def _sorted_sizes(rows: Sequence[Row], key: str) -> list[str]:
    """The rows' batch sizes or chunk sizes as text, from the smallest up."""
    if key == "batch_size":
        return [str(size) for size in sorted({row["batch_size"] for row in rows})]
    chunks = {row["chunk_size"] for row in rows if row["chunk_size"]}
    samples = {row["chunk_size"]: row["chunk_samples"] for row in rows if row["chunk_samples"]}

    def dimensions(chunk_size: str) -> list[int]:
        if chunk_size in samples:
            return [samples[chunk_size]]
        chunk = Chunk.parse(chunk_size)
        return list(chunk.sides) or [chunk.length(44100)]  # of a row that failed before its rate was known

    return sorted(chunks, key=dimensions)


def throughput(panel: Panel) -> Iterator[Chart]:
    """A chart over each size that was swept, with a line for each setting."""
    for key in _SIZE_TITLES:
        series: dict[str, list[Row]] = {}
        for row in panel.timed:
            series.setdefault(panel.label(row, without=[key]), []).append(row)
        if any(len({value_of(row, key) for row in rows}) > 1 for rows in series.values()):
            yield _throughput_chart(panel, key, series)


def _throughput_chart(panel: Panel, key: str, series: dict[str, list[Row]]) -> Chart:
    speed = _speed_for(panel.timed, across_chunks=key == "chunk_size")
    sizes = _sorted_sizes(panel.timed, key)
    rank_of_size = {size: rank for rank, size in enumerate(sizes)}

    def lines_first_then_fastest(label: str) -> tuple[bool, float]:
        return len(series[label]) < 2, -max(map(speed.of, series[label]))

    labels = sorted(series, key=lines_first_then_fastest)[: figure.MAX_SERIES]
    traces = []
    for number, label in enumerate(labels):
        rows = sorted(series[label], key=lambda row: rank_of_size[_size_of(row, key)])
        speeds = [speed.of(row) for row in rows]
        lows = [speed.at_time(row, row["time_high_s"]) for row in rows]
        highs = [speed.at_time(row, row["time_low_s"]) for row in rows]
        trace = scatter(
            number,
            label,
            x=[_size_of(row, key) for row in rows],
            y=speeds,
            hovertext=[panel.hover(row, speed.text(row), units.seconds(row["time_s"])) for row in rows],
            error_y=error_bars(speeds, lows, highs),
        )
        traces.append(trace)
    layout = {
        "xaxis": axis(_SIZE_TITLES[key], type="category", categoryorder="array", categoryarray=sizes),
        "yaxis": axis(speed.unit, rangemode="tozero"),
    }
    return Chart(traces, layout, left_out(len(labels), len(series), "chart shows {} settings"))


def speed_and_memory(panel: Panel) -> Iterator[Chart]:
    """Each row's speed against its peak memory, with a line through the Pareto front of the verified rows."""
    rows = [row for row in panel.timed if row["peak_memory_bytes"] and not benchmark_of(row).is_one_pass]
    if len(rows) < 2:
        return
    speed = _speed_for(rows, across_chunks="chunk_size" in panel.varying)
    size_unit, scale = figure.size_unit(max(map(_peak_bytes, rows)))
    front = _pareto_front([row for row in rows if is_trusted(row)], speed)
    on_front = set(map(id, front))
    others = sorted((row for row in rows if id(row) not in on_front), key=speed.of, reverse=True)[:_MAX_POINTS]

    def points(name: str, rows: Sequence[Row], mode: str, **marker: Any) -> Trace:
        return scatter(
            0,
            name,
            mode=mode,
            marker={"size": 8} | marker,
            line={"shape": "hv", "color": figure.BLUE},
            x=[_peak_bytes(row) * scale for row in rows],
            y=[speed.of(row) for row in rows],
            hovertext=[panel.hover(row, units.size(_peak_bytes(row)), speed.text(row)) for row in rows],
        )

    beaten = [row for row in others if is_trusted(row)]
    unverified = [row for row in others if not is_trusted(row)]
    traces = [
        points("beaten", beaten, "markers", color=figure.GREY, opacity=0.6),
        points("unverified or lossy", unverified, "markers", color=figure.ORANGE, symbol="diamond-open"),
        points("the fastest for its memory", front, "lines+markers", color=figure.BLUE, size=10),
    ]
    layout = {"xaxis": axis(f"peak memory ({size_unit})"), "yaxis": axis(speed.unit, rangemode="tozero")}
    caption = left_out(len(others) + len(front), len(rows), "{} fastest rows")
    yield Chart([trace for trace in traces if trace["x"]], layout, caption)


def _peak_bytes(row: Row) -> int:
    return row["peak_memory_bytes"] or 0


def _pareto_front(rows: Sequence[Row], speed: _Speed) -> list[Row]:
    """The rows that are faster than all with less memory, from the smallest up."""
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: (_peak_bytes(row), -speed.of(row))):
        if not front or speed.of(row) > speed.of(front[-1]):
            front.append(row)
    return front


def what_fits(panel: Panel) -> Iterator[Chart]:
    """A map with a cell for each setting and size, coloured by whether it fits in memory."""
    key = next((key for key in _SIZE_TITLES if key in panel.varying), None)
    if key is None or not any(row["peak_memory_bytes"] or row["status"] == Status.OOM for row in panel.rows):
        return
    by_label_and_size: dict[str, dict[str, Row]] = {}
    for row in panel.rows:
        by_label_and_size.setdefault(panel.label(row, without=[key]), {})[_size_of(row, key)] = row
    all_sizes = _sorted_sizes(panel.rows, key)
    sizes = all_sizes[:: math.ceil(len(all_sizes) / _MAX_SIZES)]
    labels = list(by_label_and_size)[: figure.MAX_BARS]
    grid = [[by_label_and_size[label].get(size) for size in sizes] for label in labels]

    legend = [_legend_entry(name, colour) for name, colour in _FIT_COLOURS.items()]
    layout = rows_axis(labels) | {"xaxis": axis(_SIZE_TITLES[key], type="category", showgrid=False)}
    caption = left_out(len(labels) * len(sizes), len(by_label_and_size) * len(all_sizes), "map shows {} cells")
    yield Chart([_heatmap(panel, sizes, grid), *legend], layout, caption)


def _heatmap(panel: Panel, sizes: list[str], grid: list[list[Row | None]]) -> Trace:
    def cells(describe: Callable[[Row], object], gap: object = None) -> list[list[object]]:
        return [[describe(row) if row else gap for row in line] for line in grid]

    # Each colour takes a third of the scale, from its start to its end.
    scale = [[(index + end) / 3, colour] for index, colour in enumerate(_FIT_COLOURS.values()) for end in (0, 1)]
    heatmap: Trace = {
        "type": "heatmap",
        "x": sizes,
        "y": list(range(len(grid))),
        "z": cells(_fit_colour_index),
        "text": cells(lambda row: escaped(_peak_or_status(row)), gap=""),
        "hovertext": cells(lambda row: panel.hover(row, _peak_or_status(row))),
        "colorscale": scale,
        "zmin": -0.5,
        "zmax": 2.5,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hoverinfo": "text",
        "hoverongaps": False,
    }
    if len(sizes) <= _MAX_LABELLED_SIZES:
        heatmap |= {"texttemplate": "%{text}", "textfont": {"color": "#111"}}
    return heatmap


def _fit_colour_index(row: Row) -> int:
    if row["peak_memory_bytes"]:
        return 0
    if row["status"] == Status.OOM:
        return 1
    return 2


def _peak_or_status(row: Row) -> str:
    return units.size(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else row["status"]


def _legend_entry(name: str, colour: str) -> Trace:
    """An empty series, since a heatmap has no legend of its own."""
    marker = {"color": colour, "symbol": "square", "size": 12}
    return {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "name": name, "marker": marker}
