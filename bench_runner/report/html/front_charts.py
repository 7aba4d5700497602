"""Charts of the Pareto front that `tune` found: speed-up against error, and against memory."""

from collections.abc import Iterator

from bench_runner.core import units
from bench_runner.core.tree import Tree
from bench_runner.report import front
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, hover_text, left_out, scatter

_MIN_ERROR = 1e-7  # where the reference stands on a logarithmic axis


def charts(answer: Tree, panel: Panel) -> Iterator[Chart]:
    run_ids = {row["run_id"] for row in panel.rows}
    points = [point for point in answer.get("front", ()) if point["run_id"] in run_ids]
    shown = points[: figure.MAX_SERIES]
    if len(shown) < 2:
        return

    def speedup_over(x_values: list[float], x_axis: Tree) -> Chart:
        traces = [
            scatter(
                number,
                front.name_of(point, answer),
                mode="markers",
                x=[x_values[number]],
                y=[point["speedup"]],
                hovertext=[_hover(point, answer)],
            )
            for number, point in enumerate(shown)
        ]
        layout = {"xaxis": x_axis, "yaxis": axis("speed-up", ticksuffix="x", rangemode="tozero")}
        return Chart(traces, layout, left_out(len(shown), len(points), "{} fastest"))

    errors = [max(point["relative_error"] or 0, _MIN_ERROR) for point in shown]
    yield speedup_over(errors, axis("relative error", type="log", exponentformat="e"))

    unit, scale = figure.size_unit(max(point["memory_bytes"] for point in shown))
    sizes = [point["memory_bytes"] * scale for point in shown]
    yield speedup_over(sizes, axis(f"memory ({unit})", rangemode="tozero"))


def _hover(point: Tree, answer: Tree) -> str:
    lines = [
        point["signature"],
        point["setting"],
        front.quality_of(point),
        front.score_of(point),
        units.size(point["memory_bytes"]),
        front.standing_of(point, answer),
    ]
    return hover_text(lines)
