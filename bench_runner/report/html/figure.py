"""What every chart shares: colours, labels and the form that Plotly takes."""

import html
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bench_runner.core.row import Row
from bench_runner.report.study import Study
from bench_runner.report.text import printable, setting_text, short_key
from bench_runner.status import Status
from bench_runner.store.record import TelemetrySeries

# Okabe and Ito's palette, which people with any common colour blindness can tell apart. Shapes back it up.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
SKY = "#56B4E9"
RED = "#D55E00"
YELLOW = "#F0E442"
GREY = "#666666"
COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY)
SHAPES = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star")
MAX_SERIES = len(COLOURS)
MAX_BARS = 30
_LABEL_WIDTH = 26
_LEGEND_WIDTH = 44

Trace = dict[str, Any]
Layout = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    """The arguments of one call of Plotly, and the text below it."""

    traces: list[Trace]
    layout: Layout
    caption: str = ""
    labels: Sequence[dict[str, Any]] = ()  # of points, each with `x`, `y` and `text`, the most important first
    subject: str = ""  # what tells it from the section's other charts of these rows


@dataclass(frozen=True)
class Panel:
    """The rows of one model, benchmark and kind of device. No chart mixes two panels."""

    model: str
    benchmark: str
    device: str | None
    rows: Sequence[Row]
    telemetry: Callable[[Row], TelemetrySeries]
    history: Callable[[str], list[Row]]  # every run of a signature

    @cached_property
    def study(self) -> Study:
        return Study(self.rows)

    @property
    def varying(self) -> list[str]:
        return self.study.keys

    @cached_property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == Status.OK]

    def label(self, row: Row, without: Sequence[str] = (), among: Sequence[str] | None = None) -> str:
        """The settings that tell this row from the others, or those of the keys `among`, as plain text."""
        words = []
        for key in self.varying if among is None else among:
            value = self.study.value(row, key)
            if value is None or key in without:
                continue
            if key in ("precision", "optimize"):  # Their values speak for themselves.
                words.append(setting_text(value))
            else:
                words.append(f"{self._short_key(key)}={self.study.text(row, key)}")
        return " ".join(words) or f"{row['precision']} {row['optimize']}"

    def _short_key(self, key: str) -> str:
        short = short_key(key).removeprefix("model.")
        is_taken = any(other != key and short_key(other) == short for other in self.varying)
        return key if is_taken else short

    def hover(self, row: Row, *figures: str) -> str:
        return hover_text([row["signature"], self.label(row), *figures])


def escaped(text: str) -> str:
    """Text that is safe in a label, where Plotly reads tags."""
    return html.escape(printable(text), quote=False)


def hover_text(lines: Iterable[str | None]) -> str:
    """The lines that are not empty, as one label."""
    return "<br>".join(escaped(line) for line in lines if line)


def wrapped(text: str, width: int = _LABEL_WIDTH) -> str:
    return "<br>".join(map(escaped, textwrap.wrap(text, width)))


def key_title(key: str) -> str:
    return key.replace("_", " ") if key in ("batch_size", "chunk_size", "world_size") else key


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, "zeroline": False, "gridcolor": "#e6e6e6", **options}


def axis_suffix(index: int) -> str:
    """What Plotly appends to `y` and `yaxis` for the subplot with this index."""
    return str(index + 1) if index else ""


def rows_axis(labels: Sequence[str]) -> Layout:
    """A layout with a line for each label, from the top down. Traces go by index, so labels may repeat."""
    ticks = [wrapped(label) for label in labels]
    lines_per_tick = max(tick.count("<br>") + 1 for tick in ticks)
    y_axis = axis(
        "",
        range=[len(labels) - 0.5, -0.5],
        showgrid=False,
        fixedrange=True,
        tickvals=list(range(len(labels))),
        ticktext=ticks,
    )
    return {"yaxis": y_axis, "height": 130 + len(labels) * (14 * lines_per_tick + 14)}


def error_bars(values: Sequence[float], lows: Iterable[float | None], highs: Iterable[float | None]) -> dict[str, Any]:
    above = [None if high is None else high - value for value, high in zip(values, highs, strict=True)]
    below = [None if low is None else value - low for value, low in zip(values, lows, strict=True)]
    return {"type": "data", "symmetric": False, "array": above, "arrayminus": below, "thickness": 1.2, "width": 3}


def scatter(number: int, name: str, **fields: Any) -> Trace:
    """A series of points in the colour and shape of its number. `fields` add to Plotly's fields, or replace them."""
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": wrapped(name, _LEGEND_WIDTH),
        "hoverinfo": "text",
        "marker": {"color": COLOURS[number], "symbol": SHAPES[number], "size": 8},
        "line": {"color": COLOURS[number]},
        **fields,
    }


def bars(lengths: list[float], hovers: list[str], colour: str, **fields: Any) -> Trace:
    """Horizontal bars, one for each line of `rows_axis`."""
    return {
        "type": "bar",
        "orientation": "h",
        "marker": {"color": colour},
        "hoverinfo": "text",
        "x": lengths,
        "y": list(range(len(lengths))),
        "hovertext": hovers,
        **fields,
    }


def legend_entry(text: str, colour: str, shape: str) -> dict[str, str]:
    """A trace's `meta`, for a page that draws the legend itself. Plotly's leaves a low plot no room on a phone."""
    return {"text": text, "colour": colour, "shape": shape}


def time_unit(longest_s: float) -> tuple[str, float]:
    """A unit that suits times up to this, and what to multiply seconds by."""
    if longest_s >= 1:
        return "s", 1.0
    if longest_s >= 1e-3:
        return "ms", 1e3
    return "µs", 1e6


def size_unit(largest_bytes: float) -> tuple[str, float]:
    """A unit that suits sizes up to this, and what to multiply bytes by."""
    if largest_bytes >= 2**30:
        return "GiB", 2**-30
    if largest_bytes >= 2**20:
        return "MiB", 2**-20
    return "KiB", 2**-10


def left_out(shown: int, total: int, which: str) -> str:
    """The caption of a chart that cannot show everything. `which` has a `{}` for the number shown."""
    if total <= shown:
        return ""
    return f"The {which.format(shown)} of {total:,}. The table has them all."
