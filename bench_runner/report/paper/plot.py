"""What a paper's figure shows: its points, series and notes. `figure.py` draws them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.config.chunk import Chunk
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.report.paper.caveats import Footnotes, caveats_of, failure_of
from bench_runner.report.paper.headings import describe_values, name_of
from bench_runner.report.paper.quantity import Quantity, is_quantity
from bench_runner.report.series import MAX_COLOURS, MAX_STYLES, Series, series_of
from bench_runner.report.study import Study
from bench_runner.status import Status
from bench_runner.store.conditions import check_key

_MOST_NAMES = 16  # on the x axis
_MOST_LABELS = 24


@dataclass(frozen=True)
class Point:
    x: float
    y: float | None  # None for a row that failed, where the line breaks
    interval: tuple[float, float] | None = None
    x_interval: tuple[float, float] | None = None
    label: str = ""
    marks: str = ""  # the letters of its footnotes


@dataclass(frozen=True)
class Line:
    """The points of one series, in the order of x."""

    series: Series
    points: list[Point]


@dataclass(frozen=True)
class Plot:
    x_title: str
    y: Quantity
    lines: list[Line]
    is_joined: bool  # whether a line runs through a series' points
    ticks: dict[float, str]  # the values of a key. A measured x has none.
    has_names: bool  # whether x only numbers the ticks
    notes: list[str]
    footnotes: dict[str, str]  # by letter


def make_plot(rows: Sequence[Row], x: str, y: str, by: str | None = None) -> Plot:
    """Each row is one point. Only rows that differ in nothing but `x` are joined."""
    for name in filter(None, (x, y, by)):
        check_key(name, rows)
    if not is_quantity(y, rows):
        raise UsageError(f"--y takes a numeric result, such as time_s or peak_memory_bytes, and {y} is none.")
    if by and (by == x or is_quantity(by, rows)):
        raise UsageError(f"--by takes a setting other than --x, and {by} is none.")
    study = Study(rows)
    y_quantity = Quantity.of(y, rows)
    x_quantity = Quantity.of(x, rows) if is_quantity(x, rows) else None

    def is_drawn(row: Row) -> bool:
        has_x = x_quantity.value(row) is not None if x_quantity else bool(study.text(row, x))
        return has_x and y_quantity.value(row) is not None

    drawn = list(filter(is_drawn, rows))
    if not drawn:
        raise UsageError(f"No row that ended well has both {x} and {y}. `bench-runner show` has what was measured.")
    notes = _Notes(drawn, [y_quantity, x_quantity] if x_quantity else [y_quantity])
    left_out = [
        failure_of(row) if row["status"] != Status.OK else "without a value" for row in rows if not is_drawn(row)
    ]
    if left_out:
        notes.shared.append(f"Not drawn: {', '.join(f'{count} {why}' for why, count in Counter(left_out).items())}.")
    if x_quantity:
        return _scatter(Study(drawn), x_quantity, y_quantity, by, notes)
    return _over_key(study, drawn, x, y_quantity, by, notes)


class _Notes:
    """A figure's caveats. One that holds for every point needs no mark."""

    def __init__(self, rows: Sequence[Row], quantities: Sequence[Quantity]) -> None:
        caveats = {
            id(row): list(dict.fromkeys(note for quantity in quantities for note in caveats_of(row, quantity)))
            for row in rows
        }
        self.shared = [note for note in caveats[id(rows[0])] if all(note in notes for notes in caveats.values())]
        footnotes = Footnotes()
        self.marks = {
            which: "".join(sorted(footnotes.letter_of(note) for note in notes if note not in self.shared))
            for which, notes in caveats.items()
        }
        self.footnotes = {letter: note for note, letter in footnotes.letters.items()}


def _over_key(study: Study, drawn: Sequence[Row], x: str, y: Quantity, by: str | None, notes: _Notes) -> Plot:
    title, places, has_names = _x_axis(study, x)
    named = [x, by] if by else [x]
    keys = [*named[1:], *study.other_keys(named)]
    is_drawn = set(map(id, drawn))
    rows = [
        row
        for group in study.grouped(study.rows, keys).values()
        if any(id(row) in is_drawn for row in group)
        for row in group
        if study.text(row, x)
    ]

    def point(row: Row) -> Point:
        return Point(places[study.text(row, x)], y.value(row), y.interval(row), marks=notes.marks.get(id(row), ""))

    lines = [
        Line(series, sorted(map(point, series.rows), key=lambda point: point.x))
        for series in _distinct_series(study, rows, keys, by)
    ]
    ticks = {place: text if has_names else f"{place:,.10g}" for text, place in places.items()}
    return Plot(title, y, lines, study.is_ordered(x), ticks, has_names, notes.shared, notes.footnotes)


def _x_axis(study: Study, key: str) -> tuple[str, dict[str, float], bool]:
    """The title, the place of each of the key's values, and whether those places only number them."""
    levels = list(filter(None, study.levels(key)))
    title = "Batch size" if key == "batch_size" else name_of(key)
    if key == "chunk_size":
        chunks = {text: Chunk.parse(text) for text in levels}
        if all(chunk.seconds for chunk in chunks.values()):
            return "Chunk (s)", {text: float(chunk.seconds or 0) for text, chunk in chunks.items()}, False
        if all(len(chunk.sides) == 1 for chunk in chunks.values()):
            title = "Chunk (samples)" if any(row["chunk_samples"] for row in study.rows) else "Chunk size"
            return title, {text: chunk.sides[0] for text, chunk in chunks.items()}, False
    elif study.is_ordered(key):
        return title, {text: float(text) for text in levels}, False
    if len(levels) > _MOST_NAMES:
        raise UsageError(
            f"{key} has {len(levels):,} values, and an axis names {_MOST_NAMES}. Choose some with --where."
        )
    return title, {text: place for place, text in enumerate(levels)}, True


def _scatter(study: Study, x: Quantity, y: Quantity, by: str | None, notes: _Notes) -> Plot:
    """One result against another. No two points share their settings, so each has a label and none is joined."""
    keys = [by] if by else []
    label_keys = study.other_keys(keys)
    if len(study.rows) > _MOST_LABELS:
        raise UsageError(
            f"Against {x.column}, each of the {len(study.rows):,} rows needs a label, and there is room for "
            f"{_MOST_LABELS}. Choose some with --where, or give --x one of: {', '.join(study.keys)}."
        )

    def point(row: Row) -> Point:
        label = describe_values(label_keys, study.texts(row, label_keys))
        return Point(x.value(row) or 0, y.value(row), y.interval(row), x.interval(row), label, notes.marks[id(row)])

    lines = [Line(series, list(map(point, series.rows))) for series in _distinct_series(study, study.rows, keys, by)]
    return Plot(x.heading, y, lines, False, {}, False, notes.shared, notes.footnotes)


def _distinct_series(study: Study, rows: Sequence[Row], keys: Sequence[str], by: str | None) -> list[Series]:
    all_series = series_of(study, rows, keys, by)
    if any(series.colour >= MAX_COLOURS for series in all_series):
        raise UsageError(
            f"The rows also differ in {', '.join(keys)}, which makes {len(all_series):,} series. A figure tells "
            f"{MAX_COLOURS} values of --by apart, in {MAX_STYLES} styles. Choose some, as with "
            f"--where {keys[-1]}={study.text(rows[0], keys[-1])}."
        )
    return all_series
