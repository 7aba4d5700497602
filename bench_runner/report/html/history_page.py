"""A signature's history as a page of charts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench_runner.comparing.versions import Version, versions
from bench_runner.core import units
from bench_runner.core.columns import Figures
from bench_runner.report.comparisons import ratio_text
from bench_runner.report.history import DRIFTS, label_of
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Trace, axis, errors, styled, text
from bench_runner.report.html.page import write_page

_MOST_TICKS = 40


def write_history_page(lines: Sequence[Figures], path: Path) -> None:
    sections = versions(lines)
    titles = [benchmark + f" on {device}" * bool(device) for benchmark, device in sections]
    charts = list(map(_chart, sections.values()))
    write_page(path, "history.html", charts, title=f"History of {lines[0]['signature']}", titles=titles, note=DRIFTS)


def _hover(version: Version, *figures: str) -> str:
    last = version.lines[-1]
    about = (label_of(version), last["subject"], last["torch_version"] and f"torch {last['torch_version']}")
    return "<br>".join(map(text, filter(None, (*about, *figures, units.counted(len(version.lines), "run")))))


def _spread(own: Sequence[Version], name: str, scale: float, as_text: Any) -> Trace:
    """Each version's median, with a bar from its least to its most."""
    values = {place: values for place, version in enumerate(own) if (values := version.values(name))}
    medians = [own[place].median(name) or 0 for place in values]
    ends = ([end(one) * scale for one in values.values()] for end in (min, max))
    return {
        "x": list(values),
        "y": (y := [median * scale for median in medians]),
        "error_y": errors(y, *ends),
        "hovertext": [_hover(own[place], as_text(median)) for place, median in zip(values, medians, strict=True)],
    }


def _paired(own: Sequence[Version]) -> Trace:
    paired = {place: line for place, version in enumerate(own) if (line := version.paired)}
    ratios, lows, highs = ([line[name] for line in paired.values()] for name in ("ratio", "ratio_low", "ratio_high"))
    hovers = [_hover(own[place], f"{ratio_text(line)} against {line['against']}") for place, line in paired.items()]
    return {
        "x": list(paired),
        "y": ratios,
        "error_y": errors(ratios, lows, highs),
        "hovertext": hovers,
        "mode": "markers",
    }


def _chart(own: Sequence[Version]) -> dict[str, Any]:
    time_unit, time_scale = figure.time_unit(max(version.median("time_s") or 0 for version in own))
    size_unit, size_scale = figure.size_unit(max(version.median("peak_memory_bytes") or 0 for version in own))
    rows = {
        f"a step ({time_unit})": _spread(own, "time_s", time_scale, units.seconds),
        "paired ratio (99%)": _paired(own),
        f"peak ({size_unit})": _spread(own, "peak_memory_bytes", size_scale, lambda size: units.size(int(size))),
    }
    rows = {name: trace for name, trace in rows.items() if trace["x"]}
    has_torches = len({version.lines[0]["torch_version"] for version in own}) > 1
    ticks = range(0, len(own), -(-len(own) // _MOST_TICKS))
    labels = [" ".join([label_of(own[at]), *[str(own[at].lines[0]["torch_version"])] * has_torches]) for at in ticks]
    layout: dict[str, Any] = {
        "grid": {"rows": len(rows), "columns": 1},
        "height": 120 + 170 * len(rows),
        "xaxis": axis("", tickvals=list(ticks), ticktext=list(map(text, labels)), range=[-0.5, len(own) - 0.5]),
    }
    traces = []
    for place, (name, trace) in enumerate(rows.items()):
        suffix = str(place + 1) if place else ""
        layout[f"yaxis{suffix}"] = axis(name) if "ratio" in name else axis(name, rangemode="tozero")
        if "ratio" in name:
            level = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "yref": f"y{suffix}", "y0": 1, "y1": 1}
            layout["shapes"] = [level | {"line": {"color": figure.GREY, "width": 1, "dash": "dot"}}]
        traces.append(styled(place, name) | trace | {"yaxis": f"y{suffix}"})
    return {"traces": traces, "layout": layout}
