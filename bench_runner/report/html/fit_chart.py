"""The map of the sizes that fit in memory."""

import math
from collections.abc import Callable, Iterator

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, Trace, axis, escaped, left_out, rows_axis
from bench_runner.status import Status

_MAX_SIZES = 60
_MAX_LABELLED_SIZES = 8
_FIT_COLOURS = {"fits": "#bfe0f5", "out of memory": figure.ORANGE, "no answer": "#d9d9d9"}


def what_fits(panel: Panel) -> Iterator[Chart]:
    """A map with a cell for each setting and size, coloured by whether it fits in memory.

    If everything fits, it would only repeat the chart of the peaks' parts.
    """
    keys = [key for key in ("batch_size", "chunk_size", *panel.varying) if key in panel.varying]
    key = next(filter(panel.study.is_ordered, keys), None)
    if key is None or not any(row["status"] == Status.OOM for row in panel.rows):
        return
    by_label_and_size: dict[str, dict[str, Row]] = {}
    for row in panel.rows:
        by_label_and_size.setdefault(panel.label(row, without=[key]), {})[panel.study.text(row, key)] = row
    all_sizes = panel.study.levels(key)
    sizes = all_sizes[:: math.ceil(len(all_sizes) / _MAX_SIZES)]
    labels = list(by_label_and_size)[: figure.MAX_BARS]
    grid = [[by_label_and_size[label].get(size) for size in sizes] for label in labels]

    legend = [_legend_entry(name, colour) for name, colour in _FIT_COLOURS.items()]
    layout = rows_axis(labels) | {"xaxis": axis(escaped(figure.key_title(key)), type="category", showgrid=False)}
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
