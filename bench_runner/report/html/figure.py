"""What every chart shares: colours, labels and the form that Plotly takes."""

import html
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bench_runner.core.row import Row
from bench_runner.report.text import printable, setting_text, short_key
from bench_runner.status import Status
from bench_runner.store.differences import setting, varying_choices

# Okabe and Ito's palette, which people with any common colour blindness can tell apart. Shapes back it up.
BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY = COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7"),
    *("#56B4E9", "#D55E00", "#F0E442", "#666666"),
)
SHAPES = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star")
MOST_SERIES, MOST_BARS = len(COLOURS), 30
_LABEL_WIDTH, _LEGEND_WIDTH = 26, 44

Trace = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    traces: list[Trace]
    layout: dict[str, Any]
    caption: str = ""


@dataclass(frozen=True)
class Panel:
    """The rows of one model, benchmark and kind of device. No chart mixes two panels."""

    model: str
    benchmark: str
    device: str | None
    rows: Sequence[Row]
    telemetry: Callable[[Row], dict[str, list[list[float]]]]
    history: Callable[[str], list[Row]]  # every run of a signature

    @cached_property
    def varying(self) -> list[str]:
        return varying_choices(self.rows)

    @cached_property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == Status.OK]

    def label(self, row: Row, without: Sequence[str] = (), among: Sequence[str] | None = None) -> str:
        """What tells this row from the others, as plain text."""
        keys = [key for key in (self.varying if among is None else among) if key not in without]
        values = [(key, setting_text(value)) for key in keys if (value := setting(row, key)) is not None]
        words = [value if key in ("precision", "optimize") else f"{short_key(key)}={value}" for key, value in values]
        return " ".join(words) or f"{row['precision']} {row['optimize']}"

    def hover(self, row: Row, *figures: str) -> str:
        return "<br>".join(map(text, (row["signature"], self.label(row), *figures)))


def text(plain: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(printable(plain), quote=False)


def wrapped(plain: str, width: int = _LABEL_WIDTH) -> str:
    return "<br>".join(map(text, textwrap.wrap(plain, width)))


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, "zeroline": False, "gridcolor": "#e6e6e6", **more}


def rows_axis(labels: Sequence[str]) -> dict[str, Any]:
    """Layout for one line a label, from the top down. Traces place themselves by index, so labels may repeat."""
    ticks, places = list(map(wrapped, labels)), list(range(len(labels)))
    lines = max(tick.count("<br>") + 1 for tick in ticks)
    y = axis("", range=[len(labels) - 0.5, -0.5], showgrid=False, fixedrange=True, tickvals=places, ticktext=ticks)
    return {"yaxis": y, "height": 130 + len(labels) * (14 * lines + 14)}


def errors(values: Sequence[float], lows: Iterable[float | None], highs: Iterable[float | None]) -> dict[str, Any]:
    above = [None if high is None else high - value for value, high in zip(values, highs, strict=True)]
    below = [None if low is None else value - low for value, low in zip(values, lows, strict=True)]
    return {"type": "data", "symmetric": False, "array": above, "arrayminus": below, "thickness": 1.2, "width": 3}


def styled(number: int, name: str) -> Trace:
    look = {
        "marker": {"color": COLOURS[number], "symbol": SHAPES[number], "size": 8},
        "line": {"color": COLOURS[number]},
    }
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": wrapped(name, _LEGEND_WIDTH),
        "hoverinfo": "text",
        **look,
    }


def bars(lengths: list[float], hovers: list[str], colour: str) -> Trace:
    look = {"type": "bar", "orientation": "h", "marker": {"color": colour}, "hoverinfo": "text"}
    return look | {"x": lengths, "y": list(range(len(lengths))), "hovertext": hovers}


def time_unit(longest_s: float) -> tuple[str, float]:
    """A unit that suits times up to this, and what to multiply seconds by."""
    return ("s", 1.0) if longest_s >= 1 else ("ms", 1e3) if longest_s >= 1e-3 else ("µs", 1e6)


def size_unit(largest: float) -> tuple[str, float]:
    return ("GiB", 2**-30) if largest >= 2**30 else ("MiB", 2**-20) if largest >= 2**20 else ("KiB", 2**-10)


def left_out(shown: int, total: int, which: str) -> str:
    return f"The {which.format(shown)} of {total:,}. The table has them all." if total > shown else ""
