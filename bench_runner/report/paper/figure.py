"""Draws a plot with matplotlib, at the width of a paper's column, as PDF, SVG or PNG."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.report.paper.headings import describe_values
from bench_runner.report.paper.plain_text import superscript
from bench_runner.report.paper.plot import Line, Plot, Point
from bench_runner.report.paper.point_labels import label_points
from bench_runner.report.paper.quantity import SCORES
from bench_runner.report.text import on_one_line

WIDTH_IN = 3.3
_PLOT_HEIGHT_IN = 2.2
_FONT = "DejaVu Sans"  # which comes with matplotlib
_STYLE = {
    "font.family": _FONT,
    "font.size": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "bench-runner",
    "savefig.dpi": 300,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 4.2,
    "lines.markeredgewidth": 0.8,
}
_CREATOR = "bench-runner figure"
# With no date, the same rows give the same file.
_METADATA: dict[str, dict[str, str | None]] = {
    ".pdf": {"Creator": _CREATOR, "CreationDate": None},
    ".svg": {"Creator": _CREATOR, "Date": None},
    ".png": {"Software": _CREATOR},
}
# Neighbours differ in lightness, and each has its own marker, so that they also differ in grey.
_COLOURS = ("#003f6b", "#E69F00", "#009E73", "#000000", "#56B4E9", "#D55E00", "#CC79A7", "#777777")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "p")
_LINE_STYLES = (("-", "full"), ("--", "none"), (":", "left"), ("-.", "bottom"))  # with the marker's filling
_WIDE_RANGE = 30  # the ratio of the largest value to the least, from which an axis is logarithmic
_MOST_TICKS = 9
_LEGEND_CHARACTERS = 42  # in a line
_LEGEND_LOOK: dict[str, Any] = {
    "frameon": False,
    "columnspacing": 1,
    "handlelength": 2.4,
    "handletextpad": 0.4,
    "borderpad": 0,
}
_NOTE_CHARACTERS = 66

_Entry = tuple[Line2D, str]


def write_figure(plot: Plot, path: Path) -> None:
    suffix = path.suffix.lower()
    _refuse_other_files(path)
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # An SVG's viewer has further fonts.
        figure = draw(plot, keeps_any_character=suffix == ".svg")
        with replacing(path) as temporary:
            figure.savefig(temporary, format=suffix.removeprefix("."), metadata=_METADATA[suffix])


def _refuse_other_files(path: Path) -> None:
    """A figure replaces no file but an earlier figure of ours."""
    if path.suffix.lower() not in _METADATA:
        raise UsageError(f"{path} would get a figure, so its name must end in .pdf, .svg or .png.")
    if path.is_file() and path.stat().st_size:
        content = path.read_bytes()
        includes_figures = b"/PTEX." in content  # as a paper does, with their metadata
        if _CREATOR.encode() not in content or includes_figures:
            raise UsageError(f"{path} is no figure of ours, and is not overwritten. Choose another --out.")


def draw(plot: Plot, keeps_any_character: bool = False) -> Figure:
    """The figure, with its legend above the axes and its notes below."""

    def shown(text: str, width: int) -> str:
        text = on_one_line(text)
        return textwrap.fill(text if keeps_any_character else _within_font(text), width)

    figure = Figure(figsize=(WIDTH_IN, _PLOT_HEIGHT_IN), layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    labelled = []
    for number, line in enumerate(plot.lines):
        shift = 0.5 * ((number + 0.5) / len(plot.lines) - 0.5) if plot.has_names and not plot.is_joined else 0
        _draw_line(axes, line, plot.is_joined, shift)
        for point in line.points:
            text = point.label + superscript(point.marks) if point.label else point.marks
            if point.y is not None:
                labelled.append(((point.x + shift, point.y), shown(text, 24)))
    axes.set_xlabel(shown(plot.x_title, 45))
    axes.set_ylabel(shown(plot.y.heading, 30))
    _scale_y(axes, plot)
    _scale_x(axes, plot, {place: shown(text, 18) for place, text in plot.ticks.items()})

    extra_px = 0.0
    groups = [[(handle, shown(text, _LEGEND_CHARACTERS)) for handle, text in group] for group in _legend(plot)]
    if groups:
        extra_px += _add_legend(figure, groups).get_window_extent().height
    notes = [*plot.notes, *(f"{superscript(letter)} {note}" for letter, note in plot.footnotes.items())]
    if notes:
        text = "\n".join(shown(note, _NOTE_CHARACTERS) for note in notes)
        extra_px += figure.supxlabel(text, x=0.02, ha="left", fontsize=6).get_window_extent().height
    figure.set_figheight(_PLOT_HEIGHT_IN + extra_px / figure.dpi)

    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # The labels are placed for this layout.
    label_points(axes, labelled)
    return figure


def _within_font(text: str) -> str:
    """The text with the code of each character that the font lacks, which would be an empty box."""
    font = font_manager.get_font(font_manager.findfont(_FONT))
    return "".join(letter if font.get_char_index(ord(letter)) else f"[U+{ord(letter):04X}]" for letter in text)


def _look(colour: int, style: int) -> dict[str, Any]:
    dashes, filling = _LINE_STYLES[style]
    return {"color": _COLOURS[colour], "marker": _MARKERS[colour], "linestyle": dashes, "fillstyle": filling}


def _draw_line(axes: Axes, line: Line, is_joined: bool, shift: float) -> None:
    def reaches(values: Sequence[float], intervals: Sequence[tuple[float, float] | None]) -> list[list[float]] | None:
        if not any(intervals):
            return None
        ends = [interval or (math.nan, math.nan) for interval in intervals]
        below = [abs(value - low) for value, (low, _) in zip(values, ends, strict=True)]
        return [below, [abs(high - value) for value, (_, high) in zip(values, ends, strict=True)]]

    look = _look(line.series.colour, line.series.style)
    if not is_joined:
        look["linestyle"] = "none"
    xs = [point.x + shift for point in line.points]
    ys = [math.nan if point.y is None else point.y for point in line.points]
    x_reaches = reaches(xs, [point.x_interval for point in line.points])
    y_reaches = reaches(ys, [point.interval for point in line.points])
    axes.errorbar(xs, ys, xerr=x_reaches, yerr=y_reaches, elinewidth=0.7, capsize=1.5, **look)


def _points(plot: Plot) -> list[Point]:
    return [point for line in plot.lines for point in line.points if point.y is not None]


def _is_wide(values: Sequence[float]) -> bool:
    return 0 < _WIDE_RANGE * min(values) < max(values)


def _tick_plainly(axis: Axis) -> None:
    """Labels a logarithmic axis without mathtext, which is off."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _scale_y(axes: Axes, plot: Plot) -> None:
    """The axis goes by the values, since the interval of two noisy processes can be many times as wide."""
    values = [point.y or 0 for point in _points(plot)]
    ends = [end for point in _points(plot) for end in point.interval or ()]
    top = min(max(values + ends), 2 * max(values))
    if _is_wide(values):
        axes.set_yscale("log")
        axes.set_ylim(max(min(values + ends), min(values) / 2) / 1.3, top * 1.3)
        _tick_plainly(axes.yaxis)
        return
    axes.ticklabel_format(axis="y", useOffset=False)
    if min(values) >= 0 and top > 0 and plot.y.column not in SCORES:
        axes.set_ylim(0, 1.08 * top)
    if plot.y.column == "speedup":
        axes.axhline(1, color="#777777", linewidth=0.6, zorder=1)


def _scale_x(axes: Axes, plot: Plot, ticks: dict[float, str]) -> None:
    places = sorted(ticks) or [point.x for point in _points(plot)]
    gaps = [after - before for before, after in pairwise(places)]
    grows_by_factors = bool(ticks) and len(places) > 3 and places[0] > 0 and gaps[-1] >= 4 * gaps[0]
    if not plot.has_names and (_is_wide(places) or grows_by_factors):
        axes.set_xscale("log")
        _tick_plainly(axes.xaxis)
    if not ticks:
        axes.set_xmargin(0.12)
    elif plot.has_names or len(ticks) <= _MOST_TICKS:
        is_crowded = max(map(len, ticks.values())) * len(ticks) > 44
        slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axes.set_xticks(list(ticks), list(ticks.values()), **slant)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    if plot.has_names:
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        axes.grid(visible=False, axis="x")


def _legend(plot: Plot) -> list[list[_Entry]]:
    """The entries of the colours, and those of the styles in grey."""

    def entry(look: dict[str, Any], values: dict[str, str]) -> _Entry:
        if not plot.is_joined:
            look["linestyle"] = "none"
        return Line2D([], [], **look), describe_values(list(values), list(values.values())) or "not set"

    colours = {line.series.colour: line.series.colour_values for line in plot.lines if line.series.colour_values}
    styles = {line.series.style: line.series.style_values for line in plot.lines if line.series.style_values}
    groups = [
        [entry(_look(colour, 0), colours[colour]) for colour in sorted(colours)],
        [entry(_look(0, style) | {"color": "#777777"}, styles[style]) for style in sorted(styles)],
    ]
    return list(filter(None, groups))


def _add_legend(figure: Figure, groups: Sequence[list[_Entry]]) -> Legend:
    """Adds a legend that reads along its lines, with as many columns as fit. Each group starts a line."""
    blank = (Line2D([], [], linestyle="none"), "")
    for columns in range(max(map(len, groups)), 0, -1):
        entries = [entry for group in groups for entry in group + [blank] * (-len(group) % columns)]
        by_column = [entry for column in range(columns) for entry in entries[column::columns]]
        handles, labels = zip(*by_column, strict=True)
        legend = figure.legend(handles, labels, loc="outside upper center", ncols=columns, **_LEGEND_LOOK)
        if columns == 1 or legend.get_window_extent().width < 0.97 * figure.bbox.width:
            break
        legend.remove()
    return legend
