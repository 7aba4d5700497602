"""Lays rows out as a paper's table. `latex.py` and `markdown.py` then only spell it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bench_runner.core.columns import added_columns
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row, value_of
from bench_runner.report.paper.best import best_rows
from bench_runner.report.paper.caveats import Footnotes, caveats_of, failure_of, is_lower_bound
from bench_runner.report.paper.digits import plain_number, with_interval
from bench_runner.report.paper.headings import describe_shared, in_a_sentence, names_of
from bench_runner.report.paper.quantity import SCORES, Quantity, is_quantity
from bench_runner.report.study import Study
from bench_runner.status import Status
from bench_runner.store.conditions import check_key

MISSING = "\N{EN DASH}"
_SPEEDS = ("tokens_per_s", "realtime_factor", "throughput")  # The first that all rows have is shown.
_MOST_PIVOT_VALUES = 24


@dataclass(frozen=True)
class Heading:
    name: str
    unit: str = ""
    is_number: bool = False
    pivot_value: str | None = None  # in one of the columns that a pivot makes of a figure

    @property
    def text(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    is_best: bool = False
    marks: Sequence[str] = ()  # the letters of its footnotes


@dataclass(frozen=True)
class Table:
    headings: list[Heading] = field(default_factory=list)
    lines: list[list[Cell]] = field(default_factory=list)
    pivot_name: str = ""
    notes: list[str] = field(default_factory=list)
    footnotes: dict[str, str] = field(default_factory=dict)  # by letter

    def flat_heading(self, heading: Heading) -> str:
        """A heading for a table that has only one line of them."""
        if heading.pivot_value is None:
            return heading.text
        return f"{heading.text}, {self.pivot_name} {heading.pivot_value}"


def make_table(
    rows: Sequence[Row], columns: Sequence[str] = (), pivot: str | None = None, keeps_order: bool = False
) -> Table:
    """The table of these columns, or else of the keys that vary and the main figures.

    Unless it `keeps_order`, the rows of one benchmark and kind of device come together.
    """
    if not rows:
        return Table()
    if not keeps_order:
        sections = Study(rows).grouped(rows, ["benchmark", "device_name"])
        rows = [row for section in sections.values() for row in section]
    builder = _Builder(Study(rows))
    if pivot is None:
        return builder.with_a_line_for_each_row(columns)
    check_key(pivot, rows)
    return builder.pivoted(pivot, columns)


def _main_figures(rows: Sequence[Row]) -> list[str]:
    timed = [row for row in rows if row["time_s"]]
    speed = next((name for name in _SPEEDS if all(value_of(row, name) for row in timed)), "throughput")
    names = ["parameters", "flops", "time_s", "call_median_s", "call_p99_s", "first_token_s", speed]
    names += ["peak_memory_bytes", "speedup", *SCORES, *added_columns(rows)]
    return [name for name in names if name == "time_s" or any(value_of(row, name) is not None for row in rows)]


class _Builder:
    """Makes one table, and collects its notes on the way."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._rows = study.rows
        self._quantities: dict[str, Quantity] = {}
        self._best: set[tuple[int, str]] = set()  # by a row's id and a column
        self._said: set[tuple[int, str]] = set()  # by a row's id: its failure and caveats, which it shows once
        self._footnotes = Footnotes()

    def with_a_line_for_each_row(self, columns: Sequence[str]) -> Table:
        keys = self._study.keys or ["model"]
        columns = self._prepared(columns or [*keys, *_main_figures(self._rows)])
        lines = [[self._cell(row, column) for column in columns] for row in self._rows]
        return self._table(self._headings(columns), lines)

    def pivoted(self, pivot: str, columns: Sequence[str]) -> Table:
        """A line for each combination of the other keys, so that each cell has at most one row."""
        study = self._study
        values = study.levels(pivot)
        if is_quantity(pivot, self._rows):
            raise UsageError(f"--pivot takes a setting, and {pivot} is a result. {_offer(study.keys)}")
        if len(values) > _MOST_PIVOT_VALUES:
            raise UsageError(
                f"--pivot {pivot} would make {len(values):,} columns of each figure, and the limit is "
                f"{_MOST_PIVOT_VALUES}. Choose some with --where."
            )
        keys = study.other_keys([pivot, *(name for name in columns if not is_quantity(name, self._rows))])
        keys += [name for name in columns if name in study.keys and name != pivot]
        keys += [name for name in columns if self._is_renamed_key(name, pivot)]
        keys.sort(key=lambda key: list(columns).index(key) if key in columns else -1)
        groups = list(study.grouped(self._rows, keys).values())

        figures = [name for name in columns if name not in (*keys, pivot)] or self._default_pivot_figures(groups)
        figures = self._prepared(figures)
        leading = [*keys, *(name for name in figures if self._is_same_across(name, groups))]
        spread = [name for name in figures if name not in leading]
        headings = self._headings(leading)
        for heading in self._headings(spread):
            headings += [Heading(heading.name, heading.unit, heading.is_number, value or MISSING) for value in values]

        lines = []
        for group in groups:
            row_at = {study.text(row, pivot): row for row in group}
            assert len(row_at) == len(group)
            fullest = max(group, key=lambda row: row["status"] == Status.OK)
            line = [self._cell(fullest, name) for name in leading]
            for name in spread:
                line += [self._cell(row_at[value], name) if value in row_at else Cell(MISSING) for value in values]
            lines.append(line)
        return self._table(headings, lines, pivot_name=in_a_sentence(names_of([*keys, pivot])[pivot]))

    def _is_renamed_key(self, name: str, pivot: str) -> bool:
        """Whether a chosen column stands in for one of the study's keys, as `model.width` does for a helper key."""
        study = self._study
        return name not in (*study.keys, pivot) and study.other_keys([pivot, name]) != study.other_keys([pivot])

    def _default_pivot_figures(self, groups: Sequence[Sequence[Row]]) -> list[str]:
        figures = _main_figures(self._rows)
        shown = [name for name in ("time_s", *SCORES) if name in figures]
        if "parameters" in figures and self._is_same_across("parameters", groups):
            shown.insert(0, "parameters")
        return shown

    def _is_same_across(self, column: str, groups: Sequence[Sequence[Row]]) -> bool:
        """Whether a fact of the model is the same in all of a line's rows, so that one column is enough."""
        if not is_quantity(column, self._rows) or Quantity(column, column).is_measured:
            return False
        return all(len({value_of(row, column) for row in group} - {None}) <= 1 for group in groups)

    def _prepared(self, columns: Sequence[str]) -> list[str]:
        """Works out the columns' units and best values. It adds `status` if no other column could show a failure."""
        for column in columns:
            if is_quantity(column, self._rows):
                quantity = self._quantities[column] = Quantity.of(column, self._rows)
                self._best |= {(id(row), column) for row in best_rows(self._rows, quantity)}
        shows_failures = any(quantity.is_measured for quantity in self._quantities.values())
        if not shows_failures and any(row["status"] != Status.OK for row in self._rows):
            columns = [*columns, "status"]
        return list(dict.fromkeys(columns))

    def _headings(self, columns: Sequence[str]) -> list[Heading]:
        names = names_of(columns)
        headings = []
        for column in columns:
            quantity = self._quantities.get(column)
            if quantity:
                headings.append(Heading(quantity.name, quantity.unit, is_number=True))
            else:
                headings.append(Heading(names[column], is_number=self._study.is_ordered(column)))
        return headings

    def _cell(self, row: Row, column: str) -> Cell:
        quantity = self._quantities.get(column)
        if quantity is None:
            return Cell(self._study.text(row, column) or MISSING)
        value = quantity.value(row)
        if value is None:
            yields_to_time = column == "flops" and "time_s" in self._quantities
            has_failed = quantity.is_measured and row["status"] != Status.OK and not yields_to_time
            return Cell(failure_of(row) if has_failed and self._is_new(row, "failure") else MISSING)

        ends = quantity.interval(row)
        text, interval = with_interval(value, *ends) if ends else (plain_number(value), "")
        if is_lower_bound(row, quantity):
            text = f"≥ {text}"
        caveats = [note for note in caveats_of(row, quantity) if self._is_new(row, note)]
        marks = sorted(map(self._footnotes.letter_of, caveats))
        return Cell(text, interval, is_best=(id(row), column) in self._best, marks=marks)

    def _is_new(self, row: Row, remark: str) -> bool:
        is_new = (id(row), remark) not in self._said
        self._said.add((id(row), remark))
        return is_new

    def _table(self, headings: list[Heading], lines: list[list[Cell]], pivot_name: str = "") -> Table:
        notes = [describe_shared(self._study), *self._interval_notes()]
        if self._best:
            notes.append("Bold: the best verified value for the same input and device, and those that tie with it.")
        footnotes = {letter: note for note, letter in self._footnotes.letters.items()}
        return Table(headings, lines, pivot_name, list(filter(None, notes)), footnotes)

    def _interval_notes(self) -> list[str]:
        names_by_confidence: dict[str, list[str]] = {}
        for quantity in self._quantities.values():
            if any(map(quantity.interval, self._rows)):
                names_by_confidence.setdefault(quantity.confidence, []).append(in_a_sentence(quantity.name))
        return [f"{level} intervals for {' and '.join(names)}." for level, names in names_by_confidence.items()]


def _offer(keys: Sequence[str]) -> str:
    return f"These rows differ in: {', '.join(keys)}." if keys else "There is only one row."
