"""Picks the rows that a command or a function was asked for: by sweep or signature, then by their values."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench_runner.core import tree, units
from bench_runner.core.columns import COLUMNS
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.row import Row
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.rows import Entry, experiment_of, index_runs, planned_row, signature_entries, sweep_entries
from bench_runner.store.store import Store, match_prefix
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep
from bench_runner.store.swept import config_value, extra_columns

_CONDITION = re.compile(r"\s*([\w.-]+)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NOBODY = Activity(False, [])


@dataclass(frozen=True)
class Selection:
    title: str
    entries: list[Entry]
    sweep: Sweep | None = None
    signature: str | None = None
    activity: Activity = _NOBODY
    file: Path | None = None  # someone else's, if the rows are from that

    @property
    def rows(self) -> list[Row]:
        return [entry.row for entry in self.entries]

    def where(self, conditions: Iterable[str]) -> "Selection":
        tests = [_parse_condition(condition, self.rows) for condition in conditions]
        return replace(self, entries=[entry for entry in self.entries if all(test(entry.row) for test in tests)])

    def sorted_by(self, keys: Sequence[str]) -> "Selection":
        """A key that ends in `:desc` puts the largest first. Nulls go last either way."""
        entries = self.entries
        for key in reversed(keys):
            name = key.removesuffix(":desc").removesuffix(":asc").lstrip("-")
            is_descending = key.endswith(":desc") or key[:1] == "-"
            check_key(name, self.rows)
            known = [entry for entry in entries if column_or_key(entry.row, name) is not None]
            known.sort(key=lambda entry: _in_order(column_or_key(entry.row, name)), reverse=is_descending)
            entries = known + [entry for entry in entries if column_or_key(entry.row, name) is None]
        return replace(self, entries=entries)


def select(store: Store, reference: str | None, everything: bool = False) -> Selection:
    """With no reference, this user's latest sweep, or else anyone's."""
    if everything:
        if reference:
            raise UsageError(f"Give {reference} or --all, not both.")
        store.check_exists()
        entries: list[Entry] = []
        index = index_runs(store, store.signatures())
        for sweep in store.sweeps():
            try:
                entries += sweep_entries(store, sweep, index)
            except DamagedFile as error:
                store.note_damage(error)
        return Selection("All sweeps", entries)
    found = store.find(reference) if reference else store.latest_sweep(of_anyone=True)
    if not isinstance(found, Sweep):
        return Selection(f"Experiment {found}", signature_entries(store, found), signature=found)
    activity = Activity.of(found)
    entries = list(sweep_entries(store, found, activity=activity))
    return Selection(found.name or f"Sweep {found.id}", entries, found, activity=activity)


def name_and_file(words: Sequence[str], file: Path | None = None) -> tuple[str | None, Path | None]:
    """Of a signature or a sweep, and of a parquet file to take it from. Either may be left out."""
    files = [
        Path(word) for word in words if word.endswith((".parquet", ".pq")) or ("/" in word and Path(word).is_file())
    ]
    names, files = [word for word in words if Path(word) not in files], [*files, *filter(None, [file])]
    if len(names) > 1 or len(files) > 1:
        raise UsageError(
            f"{words[-1]} is one word too many. Name a signature or a sweep, a parquet file, or one of each."
        )
    return next(iter(names), None), next(iter(files), None)


@contextmanager
def reading(file: Path | None) -> Iterator[None]:
    """Its columns' types are checked as it is read, but not all that its JSON holds."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, ArithmeticError) as error:
        if file is None:
            raise
        raise UsageError(f"{file} holds a value that bench-runner does not write ({error!r}). Copy it again.") from None


def completed(row: Row) -> Row:
    """With the columns that its config gives, if they were dropped from the file."""
    planned = planned_row(experiment_of(row), row["benchmark"], row["sweep_id"], row["position"])
    return row | {name: value for name, value in planned.items() if row[name] is None}


def select_from_file(file: Path, reference: str | None, with_samples: bool = False) -> Selection:
    """With no reference, all of it."""
    from bench_runner.store.parquet.foreign import read_rows, with_series  # pyarrow takes a while to import

    rows, found = read_rows(file, ("status",)), None
    if reference is not None:
        found, rows = named_in(rows, reference, file)
    with reading(file):
        rows = [completed(row) | {"imported_from": row["imported_from"] or str(file)} for row in rows]
    entries = with_series(file, rows) if with_samples else list(map(Entry, rows))
    return Selection(f"{found} in {file}" if found else str(file), entries, file=file)


def named_in(rows: Sequence[Row], reference: str, file: Path) -> tuple[str, list[Row]]:
    """The signature or sweep in full, and its rows."""
    in_order = sorted(rows, key=lambda row: row["started_at"] or "")
    names = {row["sweep_name"]: row["sweep_id"] for row in in_order if row["sweep_name"]}
    candidates = [str(value) for row in rows for value in (row["signature"], row["sweep_id"]) if value]
    found = names.get(reference) or match_prefix(reference, candidates, str(file), names)
    return found, [row for row in rows if found in (row["signature"], row["sweep_id"])]


def column_or_key(row: Row, key: str) -> Any:
    """A column, or else a key of the config."""
    return row[key] if key in row else config_value(row["config"], key)


def check_key(key: str, rows: Sequence[Row]) -> None:
    if (
        rows
        and key not in COLUMNS
        and key not in (added := extra_columns(rows))
        and not any(tree.has(row["config"], key) for row in rows)
    ):
        hint = nearest(key, [*COLUMNS, *added, *dict(tree.leaves(rows[0]["config"]))], most_listed=0)
        raise UsageError(
            f"{key} is neither a column nor a config key. {hint} docs/reference/columns.md lists the columns.".replace(
                "  ", " "
            )
        )


def _in_order(value: Any) -> list[Any]:
    """Numbers by size, also within text, so that 64 comes before 128."""
    if isinstance(value, int | float):
        return ["", value]
    return [float(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", str(value)))]


def _parse_condition(condition: str, rows: Sequence[Row]) -> Callable[[Row], bool]:
    if not (match := _CONDITION.fullmatch(condition)) or not match[3]:
        raise UsageError(f"Cannot read --where {condition}. Write it like status=ok or 'time_s<50ms', in quotes.")
    key, sign, written = match.groups()
    check_key(key, rows)
    if sign not in _ORDERINGS:
        return lambda row: (
            any(_equals(column_or_key(row, key), one) for one in (written, *written.split(","))) != (sign == "!=")
        )
    limit = written if key == "started_at" else _number(key, written)

    def test(row: Row) -> bool:
        value = column_or_key(row, key)
        value = int(value) if isinstance(value, str) and value.isdecimal() else value
        if (value is not None and isinstance(value, str) != isinstance(limit, str)) or isinstance(value, list | dict):
            raise UsageError(f"{key} holds {value}, which is no number. Use = with a list of values.")
        return value is not None and bool(_ORDERINGS[sign](value, limit))

    return test


def _number(key: str, written: str) -> float:
    with suppress(ValueError):
        return float(written)
    parse = (
        units.parse_size if key.endswith("_bytes") else units.parse_seconds if key.endswith("_s") else units.parse_share
    )
    try:
        return parse(written) * (100 if key.endswith("_percent") else 1)
    except ValueError as error:
        raise UsageError(f"--where {key}: {error}.") from None


def _equals(value: Any, written: str) -> bool:
    if value is None or isinstance(value, bool):
        return written.lower() == {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        with suppress(ValueError):
            return value == float(written)
    return str(value) == written
