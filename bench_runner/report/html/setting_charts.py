"""Charts with a line or a point for each row: speed-ups, stages, operators and quality."""

from collections.abc import Iterator

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.fields import speedup_text
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, bars, errors, left_out, rows_axis, styled, text
from bench_runner.status import Status
from bench_runner.store.differences import varying_choices
from bench_runner.tuning.advice import is_trusted

_STAGES = (
    ("data wait", "data_wait_s", figure.RED),
    ("transfer", "transfer_s", figure.ORANGE),
    ("augment", "augment_s", figure.YELLOW),
    ("forward", "forward_s", figure.SKY),
    ("backward", "backward_s", figure.BLUE),
    ("optimizer", "optimizer_s", figure.GREY),
    ("other", "other_s", figure.GREEN),
)
_CHECKS = {
    "verified": (figure.BLUE, "circle"),
    "not verified": (figure.ORANGE, "diamond-open"),
    "wrong output": (figure.RED, "x"),
}
_QUALITIES = (("sdr_db", "SDR (dB)", 1), ("top1_accuracy", "top-1 accuracy (%)", 100), ("miou", "mIoU (%)", 100))
_MOST_PROFILES, _MOST_OPERATORS = 3, 10


def _check(row: Row) -> str:
    return "wrong output" if row["status"] == Status.MISMATCH else "verified" if is_trusted(row) else "not verified"


def speedups(panel: Panel) -> Iterator[Chart]:
    paired = sorted((row for row in panel.rows if row["speedup"]), key=lambda row: -row["speedup"])
    if not (rows := paired[: figure.MOST_BARS]):
        return
    traces = []
    for name, (colour, shape) in _CHECKS.items():
        if places := [place for place, row in enumerate(rows) if _check(row) == name]:
            own = [rows[place] for place in places]
            values, lows, highs = (
                [row[column] for row in own] for column in ("speedup", "speedup_low", "speedup_high")
            )
            hovers = [
                panel.hover(row, f"{speedup_text(row)}, {row['verdict']}", f"check: {row['verification'] or 'off'}")
                for row in own
            ]
            look = {"mode": "markers", "marker": {"color": colour, "symbol": shape, "size": 10}, "hovertext": hovers}
            traces.append(styled(0, name) | look | {"x": values, "y": places, "error_x": errors(values, lows, highs)})
    keys = list(dict.fromkeys(["precision", "optimize", *varying_choices(rows)]))
    baseline = {
        "type": "line",
        "x0": 1,
        "x1": 1,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"dash": "dot", "width": 1},
    }
    # By the estimates, since the interval of two or three noisy pairs can be hundreds of times as wide.
    top = 1.1 * max(1.0, *(min(row["speedup_high"] or row["speedup"], 1.5 * row["speedup"]) for row in rows))
    layout = {"xaxis": axis("speed-up", ticksuffix="x", range=[0, top]), "shapes": [baseline]}
    yield Chart(
        traces,
        layout | rows_axis([panel.label(row, among=keys) for row in rows]),
        left_out(len(rows), len(paired), "{} largest"),
    )


def stages(panel: Panel) -> Iterator[Chart]:
    staged = [row for row in panel.timed if row["forward_s"] is not None]
    if not (rows := staged[: figure.MOST_BARS]):
        return
    unit, scale = figure.time_unit(max(row["time_s"] for row in rows))
    traces = []
    for name, column, colour in _STAGES:
        if any(row[column] is not None for row in rows):
            times = [(row[column] or 0) * scale for row in rows]
            hovers = [panel.hover(row, f"{name}: {units.seconds(row[column] or 0)}") for row in rows]
            traces.append(bars(times, hovers, colour) | {"name": name})
    layout = rows_axis(list(map(panel.label, rows))) | {"xaxis": axis(f"time in a step ({unit})"), "barmode": "stack"}
    yield Chart(traces, layout, left_out(len(rows), len(staged), "first {}"))


def operators(panel: Panel) -> Iterator[Chart]:
    for row in [row for row in panel.rows if row["top_operators"]][:_MOST_PROFILES]:
        top = sorted(row["top_operators"], key=lambda entry: -entry["time_s"])[:_MOST_OPERATORS]
        unit, scale = figure.time_unit(top[0]["time_s"])
        times = [entry["time_s"] * scale for entry in top]
        hovers = [text(f"{units.seconds(entry['time_s'])}, {units.size(entry['allocated_bytes'])}") for entry in top]
        layout = rows_axis([entry["name"].removeprefix("aten::") for entry in top])
        layout |= {"xaxis": axis(f"own time in a step ({unit})"), "showlegend": False}
        yield Chart([bars(times, hovers, figure.BLUE)], layout, f"{row['signature']} {panel.label(row)}")


def quality(panel: Panel) -> Iterator[Chart]:
    for column, name, factor in _QUALITIES:
        if len(rows := [row for row in panel.timed if row[column] is not None]) > 1:
            unit, scale = figure.time_unit(max(row["validation_s"] for row in rows))
            shown = sorted(rows, key=lambda row: -row[column])[: figure.MOST_SERIES]
            traces = [
                styled(number, panel.label(row))
                | {"mode": "markers", "x": [row["validation_s"] * scale], "y": [row[column] * factor]}
                | {"hovertext": [panel.hover(row, f"{name}: {row[column] * factor:.2f}")]}
                for number, row in enumerate(shown)
            ]
            layout = {"xaxis": axis(f"time for the data set ({unit})", rangemode="tozero"), "yaxis": axis(name)}
            yield Chart(traces, layout, left_out(len(shown), len(rows), "{} best"))
