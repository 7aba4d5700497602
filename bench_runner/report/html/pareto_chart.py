"""The chart of speed against memory, with a Pareto front for each architecture."""

from collections.abc import Iterator, Sequence
from typing import Any

from bench_runner.config.variants import first_values
from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, Trace, axis, escaped, left_out, scatter
from bench_runner.report.html.speed import Speed, speed_for
from bench_runner.store.settings import benchmark_of
from bench_runner.tuning.advice import is_trusted

_MAX_POINTS = 1500
_MAX_ARCHITECTURES = 24
_MAX_LABELS = 40  # of which the page's script shows those that it finds room for


def speed_and_memory(panel: Panel) -> Iterator[Chart]:
    """Each row's speed against its peak memory. Only settings of one architecture compete for its front."""
    rows = [row for row in panel.timed if row["peak_memory_bytes"] and not benchmark_of(row).is_one_pass]
    if len(rows) < 2:
        return
    speed = speed_for(rows, across_chunks="chunk_size" in panel.varying)
    size_unit, scale = figure.size_unit(max(map(_peak_bytes, rows)))
    variant_keys = {key for row in rows for key in first_values(row["config"])}
    model_keys = [key for key in panel.study.keys_acting_on("model") if key not in variant_keys]
    architectures = list(panel.study.grouped(rows, model_keys).values())[:_MAX_ARCHITECTURES]
    fronts = [_pareto_front(list(filter(is_trusted, group)), speed) for group in architectures]
    on_a_front = [row for front in fronts for row in front]
    front_ids = set(map(id, on_a_front))
    others = [row for group in architectures for row in group if id(row) not in front_ids]
    others = sorted(others, key=speed.of, reverse=True)[:_MAX_POINTS]

    def points(name: str, rows: Sequence[Row], mode: str = "markers", **marker: Any) -> Trace:
        return scatter(
            0,
            name,
            mode=mode,
            marker={"size": 8} | marker,
            line={"shape": "hv", "color": marker["color"]},
            x=[_peak_bytes(row) * scale for row in rows],
            y=[speed.of(row) for row in rows],
            hovertext=[panel.hover(row, units.size(_peak_bytes(row)), speed.text(row)) for row in rows],
        )

    trusted = list(filter(is_trusted, others))
    unverified = [row for row in others if not is_trusted(row)]
    traces = [points("unverified or lossy", unverified, color=figure.GREY, symbol="x-open")]
    has_legend_of_models = 1 < len(architectures) <= figure.MAX_SERIES and len(architectures) < len(rows)
    if has_legend_of_models:
        for number, (group, front) in enumerate(zip(architectures, fronts, strict=True)):
            name = panel.label(group[0], among=model_keys)
            members = set(map(id, group))
            off_front = [row for row in trusted if id(row) in members]
            colour = figure.COLOURS[number]
            shape = figure.SHAPES[number]
            traces.append(points(name, front, "lines+markers", color=colour, symbol=shape) | {"legendgroup": name})
            open_points = points(name, off_front, color=colour, symbol=f"{shape}-open")
            traces.append(open_points | {"legendgroup": name, "showlegend": False})
    else:
        traces.append(points("off the front", trusted, color=figure.GREY, opacity=0.6))
        name = "the fastest for its memory" if len(architectures) == 1 else "an architecture's fastest for its memory"
        for number, front in enumerate(filter(None, fronts)):
            trace = points(name, front, "lines+markers", color=figure.BLUE, size=10)
            traces.append(trace | {"legendgroup": name, "showlegend": number == 0})

    unlabelled_keys = model_keys if has_legend_of_models else []
    labels = [
        {"x": _peak_bytes(row) * scale, "y": speed.of(row), "text": escaped(panel.label(row, without=unlabelled_keys))}
        for row in [*on_a_front, *others][:_MAX_LABELS]
    ]
    layout = {
        "height": 360,
        "xaxis": axis(f"peak memory ({size_unit})", range=[0, 1.15 * max(map(_peak_bytes, rows)) * scale]),
        "yaxis": axis(speed.unit, range=[0, 1.15 * max(map(speed.of, rows))]),
    }
    sentences = [left_out(len(others) + len(on_a_front), len(rows), "chart shows {} rows")]
    if has_legend_of_models:
        sentences.append("Each architecture has its own front. An open point is off that front.")
    yield Chart([trace for trace in traces if trace["x"]], layout, " ".join(sentences).strip(), labels)


def _peak_bytes(row: Row) -> int:
    return row["peak_memory_bytes"] or 0


def _pareto_front(rows: Sequence[Row], speed: Speed) -> list[Row]:
    """The rows that are faster than all with less memory, from the smallest up."""
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: (_peak_bytes(row), -speed.of(row))):
        if not front or speed.of(row) > speed.of(front[-1]):
            front.append(row)
    return front
