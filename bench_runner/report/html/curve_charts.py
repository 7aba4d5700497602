"""The loss curves of a setting and its baseline, in a report or as a page of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from bench_runner.core.row import CurvePoint
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, Trace, axis
from bench_runner.report.html.template import write_page
from bench_runner.verify.curves.judging import CurveVerdict

NOTE = "Both sides trained on the same batches. The band is how far the baseline strays from itself by rounding."
_BAND = "rgba(102, 102, 102, 0.25)"
_WIDE_RANGE = 30  # the ratio of the largest loss to the least, from which the axis is logarithmic

Points = Sequence[CurvePoint]
Line = Literal["loss", "baseline", "low", "high"]


def loss_curves(panel: Panel) -> Iterator[Chart]:
    """A chart for each row, those that failed first. The baseline's own curve is in each."""
    rows = [row for row in panel.rows if row.get("loss_curves")]
    rows = [row for row in rows if not row["is_baseline"]] or rows
    for row in sorted(rows, key=lambda row: not row["error"])[: figure.MAX_BARS]:
        caption = row["error"] or _summary(row["verified_steps"] or 0, row["curve_deviation"], row["curve_spread"])
        yield replace(_chart(panel.label(row), row["loss_curves"] or [], caption), subject=panel.label(row))


def write_curves_page(path: Path, title: str, verdicts: Sequence[tuple[str, CurveVerdict]]) -> None:
    """Writes a page with a chart for each named verdict."""
    charts = []
    for name, verdict in verdicts:
        caption = _summary(verdict.steps, verdict.deviation, verdict.spread)
        if verdict.problem:
            caption = f"It trains another model: {verdict.problem}."
        charts.append(_chart(name, verdict.points(), caption))
    legend = {"showlegend": True, "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"}}
    write_page(
        path,
        "charts.html",
        data=[{"traces": chart.traces, "layout": chart.layout | legend} for chart in charts],
        title=title,
        note=NOTE,
        titles=[name for name, _ in verdicts],
        captions=[chart.caption for chart in charts],
    )


def _summary(steps: int, deviation: float | None, spread: float | None) -> str:
    if not deviation:
        return f"The loss is the baseline's in each of {steps:,} steps."
    return f"Over {steps:,} steps the loss deviates by {deviation:.1e}, and the baseline's from itself by {spread:.1e}."


def _chart(name: str, points: Points, caption: str) -> Chart:
    """The losses, and below them their differences from the baseline's, which are often too small to see above."""
    traces = [*_traces(name, points, is_difference=False), *_traces(name, points, is_difference=True)]
    losses = [loss for point in points for loss in (point["loss"], point["baseline"]) if loss is not None]
    loss_axis = axis("loss", domain=[0.42, 1], exponentformat="e")
    if 0 < _WIDE_RANGE * min(losses, default=0) < max(losses, default=0):
        loss_axis |= {"type": "log", "dtick": 1}
    layout = {
        "height": 380,
        "hovermode": "x unified",
        "xaxis": axis("step", anchor="y2"),
        "yaxis": loss_axis,
        "yaxis2": axis("less the baseline's", domain=[0, 0.36], exponentformat="e"),
    }
    return Chart(traces, layout, caption)


def _traces(name: str, points: Points, is_difference: bool) -> list[Trace]:
    def value(point: CurvePoint, key: Line) -> float | None:
        loss = point[key]
        baseline = point["baseline"]
        if not is_difference:
            return loss
        if loss is None or baseline is None:
            return None
        return loss - baseline

    def line(key: Line, label: str, **fields: object) -> Trace:
        return {
            "type": "scatter",
            "mode": "lines" if len(points) > 1 else "markers",
            "name": label,
            "x": [point["step"] for point in points],
            "y": [value(point, key) for point in points],
            "yaxis": "y2" if is_difference else "y",
            "legendgroup": label,
            "showlegend": not is_difference,
            **fields,
        }

    band = "the baseline's replicas"
    return [
        line("low", band, line={"width": 0}, showlegend=False, hoverinfo="skip"),
        line("high", band, line={"width": 0}, fill="tonexty", fillcolor=_BAND, hoverinfo="skip"),
        line("baseline", "baseline", line={"color": figure.ORANGE, "width": 2}),
        line("loss", figure.wrapped(name, 44), line={"color": figure.BLUE, "width": 1.2}),
    ]
