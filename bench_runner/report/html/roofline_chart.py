"""The roofline of a script's layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.profiling.profile import Bound, Ceilings, Layer, Profile
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Trace, axis, escaped, hover_text
from bench_runner.report.profiling import wording
from bench_runner.report.profiling.fields import ceiling_share
from bench_runner.report.profiling.layer_groups import time_of

_BOUND_MARKERS: dict[Bound | None, tuple[str, str]] = {
    Bound.ARITHMETIC: (figure.BLUE, "circle"),
    Bound.MEMORY: (figure.ORANGE, "square"),
    Bound.PYTHON: (figure.PINK, "diamond"),
    Bound.NEITHER: (figure.SKY, "cross"),
    None: (figure.GREY, "circle"),
}
_MAX_POINTS = 300
_LEAST_SHARE = 0.001  # Layers that take no time would stretch the axes, and crowd the rest into a corner.
_LABELLED_POINTS = 5
_MAX_LABEL_LENGTH = 28
_SMALLEST_MARKER = 5
_LARGEST_MARKER = 30
_GIGA = 1e9


@dataclass(frozen=True)
class _Point:
    """A layer on the roofline."""

    layer: Layer
    name: str
    flops_per_byte: float
    gflops_per_s: float
    size: float  # in pixels


def roofline(profile: Profile, layers: Sequence[Layer]) -> Chart | None:
    """The layers, which come costliest first, under the measured ceilings. A point's area is its time."""
    points = _points(profile, layers)
    if not points or not profile.ceilings:
        return None
    ridges = [ceilings.flops_per_s / ceilings.bytes_per_s for ceilings in profile.ceilings]
    intensities = [point.flops_per_byte for point in points] + ridges
    left = min(intensities) / 3
    right = max(intensities) * 3
    rates = [point.gflops_per_s for point in points] + [ceilings.flops_per_s / _GIGA for ceilings in profile.ceilings]

    traces = []
    for index, ceilings in enumerate(profile.ceilings):
        traces += _roofs(ceilings, left, right, colour=("#1b1f23", figure.GREEN, figure.RED)[index % 3])
    for bound, (colour, shape) in _BOUND_MARKERS.items():
        bound_points = [point for point in points if point.layer.bound == bound]
        if bound_points:
            name = f"bound by {bound}" if bound else "bound unknown"
            marker = {"color": colour, "symbol": shape, "opacity": 0.75, "line": {"color": "#fff", "width": 1}}
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": name,
                    "meta": figure.legend_entry(name, colour, shape),
                    "x": [point.flops_per_byte for point in bound_points],
                    "y": [point.gflops_per_s for point in bound_points],
                    "marker": marker | {"size": [point.size for point in bound_points]},
                    "hoverinfo": "text",
                    "hovertext": [_point_hover(point, profile) for point in bound_points],
                }
            )
    layout = {
        "height": 440,
        "xaxis": _log_axis("FLOPs for each byte", left, right),
        "yaxis": _log_axis("GFLOP/s", min(rates) / 3, max(rates) * 3),
        "annotations": [_label(point, profile) for point in points[:_LABELLED_POINTS]],
    }
    caption = "A point's area is its layer's time. The further it lies below the ceiling, the more there is to gain."
    if len(points) < len(layers):
        caption += f" Of {len(layers):,} layers, the {len(points):,} costliest with counted arithmetic are drawn."
    return Chart(traces, layout, caption)


def _points(profile: Profile, layers: Sequence[Layer]) -> list[_Point]:
    counted = [layer for layer in layers if layer.flops and layer.bytes]  # Zero has no place on a logarithmic axis.
    shortest_s = _LEAST_SHARE * sum(map(time_of, counted))
    points = []
    for layer in counted[:_MAX_POINTS]:
        if layer.flops and layer.bytes and time_of(layer) > shortest_s:
            point = _Point(
                layer=layer,
                name=wording.layer_name(layer, profile),
                flops_per_byte=layer.flops / layer.bytes,
                gflops_per_s=layer.flops / time_of(layer) / _GIGA,
                size=max(_SMALLEST_MARKER, _LARGEST_MARKER * math.sqrt(time_of(layer) / time_of(counted[0]))),
            )
            points.append(point)
    return points


def _roofs(ceilings: Ceilings, left: float, right: float, colour: str) -> list[Trace]:
    """The ceiling with data from main memory, and a dashed slope for data that stays in the cache."""
    peak = ceilings.flops_per_s / _GIGA

    def slope(bytes_per_s: float, name: str, dash: str) -> Trace:
        return {
            "type": "scatter",
            "mode": "lines",
            "name": escaped(name),
            "meta": figure.legend_entry(name, colour, dash),
            "x": [left, ceilings.flops_per_s / bytes_per_s, right],
            "y": [min(peak, left * bytes_per_s / _GIGA), peak, peak],
            "line": {"color": colour, "width": 1.5, "dash": dash},
            "hoverinfo": "text",
            "hovertext": hover_text([name, f"{units.flop(ceilings.flops_per_s)}/s", f"{units.size(bytes_per_s)}/s"]),
        }

    roofs = [slope(ceilings.bytes_per_s, f"ceiling ({wording.ceilings_name(ceilings)})", "solid")]
    if ceilings.cache_bytes_per_s > ceilings.bytes_per_s:
        roofs.append(slope(ceilings.cache_bytes_per_s, "from the cache", "dash"))
    return roofs


def _log_axis(title: str, low: float, high: float) -> figure.Layout:
    """An axis with a tick at each power of ten, and at 2 and 5 times that if it spans few."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1,) if high / low > 300 else (1, 2, 5)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    labels = [f"{tick:,g}" for tick in ticks]
    return axis(title, type="log", range=[math.log10(low), math.log10(high)], tickvals=ticks, ticktext=labels)


def _label(point: _Point, profile: Profile) -> figure.Layout:
    """An annotation, for which the page's script finds a free place."""
    name = wording.layer_name(point.layer, profile, _MAX_LABEL_LENGTH)
    if not any(map(str.isalpha, name)):  # as in an nn.Sequential
        name += f" {point.layer.kind}"
    return {
        "x": math.log10(point.flops_per_byte),
        "y": math.log10(point.gflops_per_s),
        "text": escaped(name),
        "font": {"size": 11},
        "bgcolor": "rgba(255,255,255,0.85)",
        "arrowhead": 0,
        "arrowwidth": 1,
        "arrowcolor": figure.GREY,
    }


def _point_hover(point: _Point, profile: Profile) -> str:
    time_s = time_of(point.layer)
    lines = [
        point.name,
        point.layer.kind,
        f"{units.seconds(time_s)}, {wording.percent(wording.share_of_step(time_s, profile))} of a step",
        f"{units.flop(point.gflops_per_s * _GIGA)}/s, {units.rate(point.flops_per_byte)} FLOPs for each byte",
    ]
    share = ceiling_share(point.layer)
    if share is not None:
        lines.append(f"{wording.percent(share)} of its ceiling")
    return hover_text(lines)
