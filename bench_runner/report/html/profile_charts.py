"""The timeline and the roofline of a script's profile."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.profiling.profile import Bound, Ceilings, Layer, Phase, Profile, Span
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Trace, axis, escaped, hover_text
from bench_runner.report.profiling import wording
from bench_runner.report.profiling.fields import ceiling_share
from bench_runner.report.profiling.layer_groups import time_of

PHASE_COLOURS = {
    Phase.LOADER: figure.ORANGE,
    Phase.TRANSFER: figure.PINK,
    Phase.FORWARD: figure.BLUE,
    Phase.BACKWARD: figure.SKY,
    Phase.OPTIMIZER: figure.GREEN,
    Phase.OTHER: "#c9ced4",
}
_BOUND_MARKERS: dict[Bound | None, tuple[str, str]] = {
    Bound.ARITHMETIC: (figure.BLUE, "circle"),
    Bound.MEMORY: (figure.ORANGE, "square"),
    Bound.PYTHON: (figure.PINK, "diamond"),
    None: (figure.GREY, "circle"),
}
_MAX_LANES = 32
_MAX_SPANS = 4000  # A browser takes seconds to draw more bars.
_OPENING_STEPS = 4
_MAX_POINTS = 300
_LABELLED_POINTS = 5
_MAX_LABEL_LENGTH = 28
_SMALLEST_MARKER = 5
_LARGEST_MARKER = 30
_GIGA = 1e9


@dataclass(frozen=True)
class _Lane:
    """The spans of one thread of one rank, in the order of time."""

    name: str
    spans: list[Span]


def _legend_entry(text: str, colour: str, shape: str) -> dict[str, str]:
    """What the page draws for a trace. Plotly's own legend leaves no room for the plot on a phone."""
    return {"text": text, "colour": colour, "shape": shape}


def timeline(profile: Profile) -> Chart | None:
    """A lane for each rank and thread. It opens on a few steps, and the strip below it holds all that were kept."""
    all_lanes = _lanes(profile)
    lanes = _earliest_spans(all_lanes[:_MAX_LANES])
    if not lanes:
        return None
    origin_s = min(lane.spans[0].start_s for lane in lanes)
    end_s = max(_end_s(span) for lane in lanes for span in lane.spans)
    opening_start_s, opening_end_s = _opening_window_s(lanes)
    unit, scale = figure.time_unit(opening_end_s - opening_start_s)

    def position(time_s: float) -> float:
        return round((time_s - origin_s) * scale, 5)

    traces = []
    for phase in Phase:
        placed = [(index, span) for index, lane in enumerate(lanes) for span in _spans_in(lane, phase)]
        if placed:
            lengths = [round(span.duration_s * scale, 5) for _, span in placed]
            bars = figure.bars(lengths, [_span_hover(span) for _, span in placed], PHASE_COLOURS[phase], name=phase)
            bars["y"] = [index for index, _ in placed]
            bars["base"] = [position(span.start_s) for _, span in placed]
            bars["marker"]["line"] = {"width": 0}
            bars["meta"] = _legend_entry(phase, PHASE_COLOURS[phase], "square")
            traces.append(bars)
    marks: Trace = {"x": [], "y": []}
    for index, lane in enumerate(lanes):
        for start_s in _step_starts_s(lane).values():
            marks["x"] += [position(start_s), position(start_s), None]
            marks["y"] += [index - 0.46, index + 0.46, None]
    line = {"color": "#1b1f23", "width": 1}
    marks |= {"type": "scatter", "mode": "lines", "name": "steps", "line": line, "hoverinfo": "skip"}
    traces.append(marks)

    height = 90 + 40 * len(lanes)
    layout = figure.rows_axis([lane.name for lane in lanes]) | {"barmode": "overlay", "bargap": 0.3, "height": height}
    layout["yaxis"]["ticklabelstandoff"] = 6
    layout["xaxis"] = axis(
        "",
        ticksuffix=f" {unit}",
        exponentformat="none",
        tickangle=0,
        range=[position(opening_start_s), position(opening_end_s)],
        rangeslider={"thickness": 26 / (height - 26), "range": [0, position(end_s)]},
    )
    caption = f"The axis starts {units.seconds(origin_s)} after the launch, and a black line starts each step."
    caption += " Drag across the lanes to zoom, or move the window in the strip below them."
    if len(all_lanes) > _MAX_LANES:
        caption += f" These are the first {_MAX_LANES} lanes of {len(all_lanes):,}."
    return Chart(traces, layout, caption)


def _lanes(profile: Profile) -> list[_Lane]:
    lanes = []
    for rank in profile.ranks:
        by_thread = defaultdict(list)
        for span in sorted(rank.timeline, key=lambda span: span.start_s):
            by_thread[span.thread].append(span)
        for thread, spans in by_thread.items():
            if len(profile.ranks) == 1:
                name = thread
            elif len(by_thread) == 1:
                name = f"rank {rank.rank}"
            else:
                name = f"rank {rank.rank}, {thread}"
            lanes.append(_Lane(name, spans))
    return lanes


def _earliest_spans(lanes: list[_Lane]) -> list[_Lane]:
    """Cuts all lanes off at the same time, so that they hold no more spans than can be drawn."""
    starts_s = sorted(span.start_s for lane in lanes for span in lane.spans)
    if len(starts_s) <= _MAX_SPANS:
        return lanes
    cut = [_Lane(lane.name, [span for span in lane.spans if span.start_s < starts_s[_MAX_SPANS]]) for lane in lanes]
    return [lane for lane in cut if lane.spans]


def _end_s(span: Span) -> float:
    return span.start_s + span.duration_s


def _step_starts_s(lane: _Lane) -> dict[int, float]:
    starts_s: dict[int, float] = {}
    for span in lane.spans:
        starts_s.setdefault(span.step, span.start_s)
    return starts_s


def _opening_window_s(lanes: list[_Lane]) -> tuple[float, float]:
    """Returns the start and end of a few steps in the middle of the busiest lane, or of everything if that is short."""
    busiest = max(lanes, key=lambda lane: len(lane.spans))
    starts_s = list(_step_starts_s(busiest).values())
    if len(starts_s) > _OPENING_STEPS:
        first = (len(starts_s) - _OPENING_STEPS - 1) // 2
        return starts_s[first], starts_s[first + _OPENING_STEPS]
    spans = [span for lane in lanes for span in lane.spans]
    return min(span.start_s for span in spans), max(map(_end_s, spans))


def _spans_in(lane: _Lane, phase: Phase) -> list[Span]:
    """Returns a lane's spans of one phase. Those of `other` are also the gaps between the rest."""
    spans = [span for span in lane.spans if span.phase == phase]
    if phase != Phase.OTHER:
        return spans
    latest = lane.spans[0]
    for span in lane.spans[1:]:
        gap_s = span.start_s - _end_s(latest)
        if gap_s > 0:
            spans.append(
                Span(phase=phase, start_s=_end_s(latest), duration_s=gap_s, thread="", step=latest.step, label="")
            )
        latest = max(latest, span, key=_end_s)
    return spans


def _span_hover(span: Span) -> str:
    return hover_text([f"{span.phase}: {units.seconds(span.duration_s)}", span.label, f"step {span.step:,}"])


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
                    "meta": _legend_entry(name, colour, shape),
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
    points = []
    longest_s = max(map(time_of, layers), default=0)
    for layer in layers:
        if layer.flops and layer.bytes and time_of(layer):  # Zero has no place on a logarithmic axis.
            point = _Point(
                layer=layer,
                name=wording.layer_name(layer, profile),
                flops_per_byte=layer.flops / layer.bytes,
                gflops_per_s=layer.flops / time_of(layer) / _GIGA,
                size=max(_SMALLEST_MARKER, _LARGEST_MARKER * math.sqrt(time_of(layer) / longest_s)),
            )
            points.append(point)
    return points[:_MAX_POINTS]


def _roofs(ceilings: Ceilings, left: float, right: float, colour: str) -> list[Trace]:
    """The ceiling with data from main memory, and a dashed slope for data that stays in the cache."""
    peak = ceilings.flops_per_s / _GIGA

    def slope(bytes_per_s: float, name: str, dash: str) -> Trace:
        return {
            "type": "scatter",
            "mode": "lines",
            "name": escaped(name),
            "meta": _legend_entry(name, colour, dash),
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
