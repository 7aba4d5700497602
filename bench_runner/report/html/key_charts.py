"""Charts of the speed against each key that the sweep varied, such as a size, a width or a depth."""

from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, Trace, axis, error_bars, escaped, left_out, scatter
from bench_runner.report.html.speed import Speed, speed_for
from bench_runner.report.series import Series, series_of
from bench_runner.report.study import RUN, VERSIONS

_DASHES = ("solid", "dash", "dot", "dashdot")
_FILLINGS = ("", "-open", "-open-dot", "-dot")
_MAX_LINES = 16
# The speed-ups have the first two, from pairs. The others say when a row ran, which is the history's subject.
_CHARTED_ELSEWHERE = ("precision", "optimize", RUN, *VERSIONS)


def throughput(panel: Panel) -> Iterator[Chart]:
    """A chart over each key, with a line for each combination of the other keys."""
    study = panel.study
    for key in study.keys:
        if key in _CHARTED_ELSEWHERE:
            continue
        rows = [row for row in panel.timed if study.text(row, key) or key != "chunk_size"]
        all_series = series_of(study, rows, study.other_keys([key]))
        has_line = any(len(series.rows) > 1 for series in all_series)
        # Of keys that change together, the first stands for all.
        if has_line or (key == study.keys[0] and len(study.grouped(rows, [key])) > 1):
            yield _chart(panel, key, all_series)


def _chart(panel: Panel, key: str, all_series: Sequence[Series]) -> Chart:
    speed = speed_for(panel.timed, across_chunks=key == "chunk_size")
    levels = panel.study.levels(key)
    shown = list(all_series)
    if len(shown) > _MAX_LINES or any(series.colour >= figure.MAX_SERIES for series in shown):
        shown.sort(key=lambda series: (len(series.rows) < 2, -max(map(speed.of, series.rows))))
        shown = [
            Series(series.rows, number, series.colour_values | series.style_values, 0, {})
            for number, series in enumerate(shown[: figure.MAX_SERIES])
        ]
    traces = [_trace(panel, key, levels, series, speed) for series in shown]
    timed_levels = {panel.study.text(row, key) for row in panel.timed}
    categories = [_category(level) for level in levels if level in timed_levels]
    title = figure.key_title(key)
    layout = {
        "xaxis": axis(escaped(title), type="category", categoryorder="array", categoryarray=categories),
        "yaxis": axis(speed.unit, rangemode="tozero"),
    }
    return Chart(
        traces, layout, left_out(len(shown), len(all_series), "chart shows {} settings"), subject=f"By {title}"
    )


def _category(level: str) -> str:
    return escaped(level) or "not set"


def _trace(panel: Panel, key: str, levels: list[str], series: Series, speed: Speed) -> Trace:
    study = panel.study
    rank_of = {level: rank for rank, level in enumerate(levels)}
    rows: list[Row] = sorted(series.rows, key=lambda row: rank_of[study.text(row, key)])
    speeds = [speed.of(row) for row in rows]
    lows = [speed.at_time(row, row["time_high_s"]) for row in rows]
    highs = [speed.at_time(row, row["time_low_s"]) for row in rows]
    trace = scatter(
        series.colour,
        panel.label(rows[0], without=[key]),
        mode="lines+markers" if study.is_ordered(key) else "markers",
        x=[_category(study.text(row, key)) for row in rows],
        y=speeds,
        hovertext=[panel.hover(row, speed.text(row), units.seconds(row["time_s"])) for row in rows],
        error_y=error_bars(speeds, lows, highs),
    )
    trace["line"]["dash"] = _DASHES[series.style]
    trace["marker"]["symbol"] += _FILLINGS[series.style]
    return trace
