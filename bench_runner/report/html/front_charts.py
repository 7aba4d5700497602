"""The front that `tune` found."""

from collections.abc import Iterator

from bench_runner.core import units
from bench_runner.core.tree import Tree
from bench_runner.report import front
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, left_out, styled, text

_LEAST_ERROR = 1e-7  # where the reference stands on a logarithmic axis


def charts(answer: Tree, panel: Panel) -> Iterator[Chart]:
    runs = {row["run_id"] for row in panel.rows}
    points = [point for point in answer.get("front", ()) if point["run_id"] in runs]
    if len(shown := points[: figure.MOST_SERIES]) < 2:
        return
    unit, scale = figure.size_unit(max(point["memory_bytes"] for point in shown))
    errors = [max(point["relative_error"] or 0, _LEAST_ERROR) for point in shown]
    sizes = [point["memory_bytes"] * scale for point in shown]
    for values, x in (
        (errors, axis("relative error", type="log", exponentformat="e")),
        (sizes, axis(f"memory ({unit})", rangemode="tozero")),
    ):
        traces = [
            styled(number, f"{point['setting']} at {point[answer['over']]}")
            | {"mode": "markers", "x": [value], "y": [point["speedup"]], "hovertext": [_hover(point, answer)]}
            for number, (point, value) in enumerate(zip(shown, values, strict=True))
        ]
        layout = {"xaxis": x, "yaxis": axis("speed-up", ticksuffix="x", rangemode="tozero")}
        yield Chart(traces, layout, left_out(len(shown), len(points), "{} fastest"))


def _hover(point: Tree, answer: Tree) -> str:
    words = (point["signature"], point["setting"], front.quality_of(point), front.score_of(point))
    return "<br>".join(
        map(text, filter(None, (*words, units.size(point["memory_bytes"]), front.standing_of(point, answer))))
    )
