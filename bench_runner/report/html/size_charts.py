"""Charts over batch and chunk size: throughput, the speed and memory frontier, and what fits."""

import math
from collections.abc import Callable, Iterator, Sequence

from bench_runner.config.chunk import Chunk
from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, errors, left_out, rows_axis, styled, text
from bench_runner.status import Status
from bench_runner.store.settings import benchmark_of
from bench_runner.tuning.advice import is_trusted, work_rate

_SIZES = {"batch_size": "batch size", "chunk_size": "chunk size"}
_MOST_POINTS, _MOST_SIZES, _MOST_LABELLED = 1500, 60, 8
_FIT = (("fits", "#bfe0f5"), ("out of memory", figure.ORANGE), ("no answer", "#d9d9d9"))


def _sizes(rows: Sequence[Row], key: str) -> list[str]:
    """In order, as text."""
    if key == "batch_size":
        return [str(size) for size in sorted({row[key] for row in rows})]
    lengths = {row[key]: row["chunk_samples"] for row in rows if row[key] and row["chunk_samples"]}
    known = {row[key] for row in rows if row[key]}
    return sorted(known, key=lambda size: [lengths[size]] if size in lengths else _sides(size))


def _sides(size: str) -> list[int]:
    chunk = Chunk.parse(size)
    return list(chunk.sides) or [chunk.length(44100)]  # of a row that failed before its rate was known


def _speed(rows: Sequence[Row], across_chunks: bool) -> tuple[str, Callable[[Row], float]]:
    """Items of two chunk sizes are not the same amount of work."""
    if rows[0]["realtime_factor"]:
        return "seconds of audio a second", lambda row: row["realtime_factor"]
    if across_chunks:
        return "million input values a second", lambda row: work_rate(row) / 1e6
    return "items a second", lambda row: row["throughput"]


def throughput(panel: Panel) -> Iterator[Chart]:
    for key, name in _SIZES.items():
        series: dict[str, list[Row]] = {}
        for row in panel.timed:
            series.setdefault(panel.label(row, without=[key]), []).append(row)
        if all(len({row[key] for row in rows}) < 2 for rows in series.values()):
            continue
        (unit, speed), sizes = _speed(panel.timed, key == "chunk_size"), _sizes(panel.timed, key)
        ranked = sorted(series.items(), key=lambda pair: (len(pair[1]) < 2, -max(map(speed, pair[1]))))
        best = ranked[: figure.MOST_SERIES]
        place, traces = {size: index for index, size in enumerate(sizes)}, []
        for number, (label, rows) in enumerate(best):
            rows = sorted(rows, key=lambda row: place[str(row[key])])
            speeds = list(map(speed, rows))
            lows, highs = (
                [row[end] and speed(row) * row["time_s"] / row[end] for row in rows]
                for end in ("time_high_s", "time_low_s")
            )
            hovers = [
                panel.hover(row, f"{units.rate(speed(row))} {unit}", units.seconds(row["time_s"])) for row in rows
            ]
            points = {"x": [str(row[key]) for row in rows], "y": speeds, "hovertext": hovers}
            traces.append(styled(number, label) | points | {"error_y": errors(speeds, lows, highs)})
        x = axis(name, type="category", categoryorder="array", categoryarray=sizes)
        yield Chart(
            traces,
            {"xaxis": x, "yaxis": axis(unit, rangemode="tozero")},
            left_out(len(best), len(series), "chart shows {} settings"),
        )


def frontier(panel: Panel) -> Iterator[Chart]:
    rows = [row for row in panel.timed if row["peak_memory_bytes"] and not benchmark_of(row).is_one_pass]
    if len(rows) < 2:
        return
    unit, speed = _speed(rows, "chunk_size" in panel.varying)
    size_name, scale = figure.size_unit(max(row["peak_memory_bytes"] for row in rows))
    best: list[Row] = []
    for row in sorted(filter(is_trusted, rows), key=lambda row: (row["peak_memory_bytes"], -speed(row))):
        if not best or speed(row) > speed(best[-1]):
            best.append(row)
    on_it = set(map(id, best))
    others = sorted((row for row in rows if id(row) not in on_it), key=speed, reverse=True)
    shown = others[:_MOST_POINTS]
    kinds: list[tuple[str, list[Row], figure.Trace]] = [
        ("beaten", [row for row in shown if is_trusted(row)], {"color": figure.GREY, "opacity": 0.6}),
        (
            "not verified",
            [row for row in shown if not is_trusted(row)],
            {"color": figure.ORANGE, "symbol": "diamond-open"},
        ),
        ("the fastest for its memory", best, {"color": figure.BLUE, "size": 10}),
    ]
    traces = [
        styled(0, name)
        | {"mode": "lines+markers" if own is best else "markers", "marker": {"size": 8} | marker}
        | {"line": {"shape": "hv", "color": figure.BLUE}}
        | {"x": [row["peak_memory_bytes"] * scale for row in own], "y": list(map(speed, own))}
        | {
            "hovertext": [
                panel.hover(row, units.size(row["peak_memory_bytes"]), f"{units.rate(speed(row))} {unit}")
                for row in own
            ]
        }
        for name, own, marker in kinds
        if own
    ]
    layout = {"xaxis": axis(f"peak memory ({size_name})"), "yaxis": axis(unit, rangemode="tozero")}
    yield Chart(traces, layout, left_out(len(shown) + len(best), len(rows), "{} fastest rows"))


def what_fits(panel: Panel) -> Iterator[Chart]:
    key = next((key for key in _SIZES if key in panel.varying), None)
    if key is None or not any(row["peak_memory_bytes"] or row["status"] == Status.OOM for row in panel.rows):
        return
    lines: dict[str, dict[str, Row]] = {}
    for row in panel.rows:
        lines.setdefault(panel.label(row, without=[key]), {})[str(row[key])] = row
    every_size = _sizes(panel.rows, key)
    sizes, labels = every_size[:: math.ceil(len(every_size) / _MOST_SIZES)], list(lines)[: figure.MOST_BARS]
    cells = [[lines[label].get(size) for size in sizes] for label in labels]

    def of_each(describe: Callable[[Row], object]) -> list[list[object]]:
        return [[row and describe(row) for row in line] for line in cells]

    def outcome(row: Row) -> str:
        return units.size(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else row["status"]

    grid = {
        "type": "heatmap",
        "x": sizes,
        "y": list(range(len(labels))),
        "z": of_each(lambda row: 0 if row["peak_memory_bytes"] else 1 if row["status"] == Status.OOM else 2),
        "text": [[text(outcome(row)) if row else "" for row in line] for line in cells],
        "hovertext": of_each(lambda row: panel.hover(row, outcome(row))),
        "colorscale": [[(index + end) / 3, colour] for index, (_, colour) in enumerate(_FIT) for end in (0, 1)],
        "zmin": -0.5,
        "zmax": 2.5,
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hoverinfo": "text",
        "hoverongaps": False,
        **({"texttemplate": "%{text}", "textfont": {"color": "#111"}} if len(sizes) <= _MOST_LABELLED else {}),
    }
    key_marks = [
        {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "name": name}
        | {"marker": {"color": colour, "symbol": "square", "size": 12}}
        for name, colour in _FIT
    ]
    layout = rows_axis(labels) | {"xaxis": axis(_SIZES[key], type="category", showgrid=False)}
    yield Chart(
        [grid, *key_marks],
        layout,
        left_out(len(labels) * len(sizes), len(lines) * len(every_size), "map shows {} cells"),
    )
