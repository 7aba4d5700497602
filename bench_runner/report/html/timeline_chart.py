"""The timeline of a script's steps."""

from collections import defaultdict
from dataclasses import dataclass

from bench_runner.core import units
from bench_runner.profiling.profile import Phase, Profile, Span
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Trace, axis, hover_text
from bench_runner.report.profiling import wording

PHASE_COLOURS = {
    Phase.LOADER: figure.ORANGE,
    Phase.TRANSFER: figure.PINK,
    Phase.FORWARD: figure.BLUE,
    Phase.BACKWARD: figure.SKY,
    Phase.OPTIMIZER: figure.GREEN,
    Phase.OTHER: "#c9ced4",
}
_MAX_LANES = 32
_MAX_SPANS = 4000  # A browser takes seconds to draw more bars.
_OPENING_STEPS = 4


@dataclass(frozen=True)
class _Lane:
    """The spans of one thread of one rank, in the order of time."""

    name: str
    spans: list[Span]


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
            bars["meta"] = figure.legend_entry(phase, PHASE_COLOURS[phase], "square")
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
    layout = figure.rows_axis([lane.name for lane in lanes])
    layout.update(barmode="overlay", bargap=0.3, height=height)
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
    drawn = {Phase.OTHER, *(span.phase for lane in lanes for span in lane.spans)}
    undrawn = [phase for phase in wording.phases_of(profile) if phase not in drawn]
    if undrawn:  # Such as a generator that loads, which only the samples of the stack show.
        caption += f" Any time in {' or '.join(undrawn)} is drawn as other here."
    if len(all_lanes) > _MAX_LANES:
        caption += f" These are the first {_MAX_LANES} lanes of {len(all_lanes):,}."
    return Chart(traces, layout, caption)


def _lanes(profile: Profile) -> list[_Lane]:
    lanes = []
    for rank in profile.ranks:
        by_thread = defaultdict(list)
        for span in sorted(rank.timeline, key=lambda span: span.start_s):
            by_thread[span.thread].append(span)
        for thread, spans in sorted(by_thread.items()):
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
    """Returns the start and end of a few steps of the busiest lane, or of everything if that is short.

    They are the middle ones of those during which most lanes have spans.
    """
    busiest = max(lanes, key=lambda lane: len(lane.spans))
    starts_s = list(_step_starts_s(busiest).values())
    if len(starts_s) > _OPENING_STEPS:
        windows = list(zip(starts_s, starts_s[_OPENING_STEPS:], strict=False))
        counts = [sum(_covers(lane, *window) for lane in lanes) for window in windows]
        most = max(counts)
        fullest = [window for window, count in zip(windows, counts, strict=True) if count == most]
        return fullest[(len(fullest) - 1) // 2]
    spans = [span for lane in lanes for span in lane.spans]
    return min(span.start_s for span in spans), max(map(_end_s, spans))


def _covers(lane: _Lane, start_s: float, end_s: float) -> bool:
    return lane.spans[0].start_s <= start_s and end_s <= _end_s(lane.spans[-1])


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
