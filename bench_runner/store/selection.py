"""Picks the rows that a command or a function was asked for: by sweep or signature, then by their values."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row, value_of
from bench_runner.store.conditions import check_key, column_or_key, natural_order, parse_condition
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.rows import Entry, experiment_of, index_runs, planned_row, signature_entries, sweep_entries
from bench_runner.store.store import Store, match_prefix
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep

_IDLE = Activity(is_claimed=False, jobs=[])


@dataclass(frozen=True)
class Selection:
    """The entries of a sweep, a signature, a parquet file or the whole store."""

    title: str
    entries: list[Entry]
    sweep: Sweep | None = None
    signature: str | None = None
    activity: Activity = _IDLE
    file: Path | None = None  # someone else's parquet file, if the rows are from that

    @property
    def rows(self) -> list[Row]:
        return [entry.row for entry in self.entries]

    def where(self, conditions: Iterable[str]) -> "Selection":
        tests = [parse_condition(condition, self.rows) for condition in conditions]
        return replace(self, entries=[entry for entry in self.entries if all(test(entry.row) for test in tests)])

    def sorted_by(self, keys: Sequence[str]) -> "Selection":
        """The selection in the order of these keys. `KEY:desc` puts the largest first. Nulls go last either way."""
        entries = self.entries
        for key in reversed(keys):
            name = key.removesuffix(":desc").removesuffix(":asc").lstrip("-")
            is_descending = key.endswith(":desc") or key.startswith("-")
            check_key(name, self.rows)
            nulls = [entry for entry in entries if column_or_key(entry.row, name) is None]
            others = [entry for entry in entries if column_or_key(entry.row, name) is not None]
            others.sort(key=lambda entry: natural_order(column_or_key(entry.row, name)), reverse=is_descending)
            entries = others + nulls
        return replace(self, entries=entries)


def select(store: Store, reference: str | None, everything: bool = False) -> Selection:
    """The rows of a sweep or a signature. With no reference, those of this user's latest sweep, or else anyone's."""
    if everything:
        if reference:
            raise UsageError(f"Give {reference} or --all, not both.")
        return _select_all(store)
    target = store.find(reference) if reference else store.latest_sweep(of_anyone=True)
    if not isinstance(target, Sweep):
        return Selection(f"Experiment {target}", signature_entries(store, target), signature=target)
    activity = Activity.of(target)
    entries = list(sweep_entries(store, target, activity=activity))
    return Selection(target.name or f"Sweep {target.id}", entries, sweep=target, activity=activity)


def _select_all(store: Store) -> Selection:
    store.check_exists()
    entries: list[Entry] = []
    index = index_runs(store, store.signatures())
    for sweep in store.sweeps():
        try:
            entries += sweep_entries(store, sweep, index, with_former=True)
        except DamagedFile as error:
            store.note_damage(error)
    return Selection("All sweeps", entries)


def select_from_file(file: Path, reference: str | None, with_samples: bool = False) -> Selection:
    """The rows of a sweep or a signature in someone else's parquet file. With no reference, all of its rows."""
    from bench_runner.store.parquet.foreign import read_rows, with_series  # pyarrow takes a while to import

    rows = read_rows(file, ("status",))
    title = str(file)
    if reference is not None:
        full_name, rows = named_in(rows, reference, file)
        title = f"{full_name} in {file}"
    with reading(file):
        rows = [with_planned_columns(row) for row in rows]
    for row in rows:
        row["imported_from"] = row["imported_from"] or str(file)
    entries = with_series(file, rows) if with_samples else [Entry(row) for row in rows]
    return Selection(title, entries, file=file)


def named_in(rows: Sequence[Row], reference: str, file: Path) -> tuple[str, list[Row]]:
    """The whole signature or sweep id that `reference` stands for among a file's rows, and the rows that have it."""
    oldest_first = sorted(rows, key=lambda row: row["started_at"] or "")
    latest_by_name = {row["sweep_name"]: row["sweep_id"] for row in oldest_first if row["sweep_name"]}
    candidates = [str(value) for row in rows for value in (row["signature"], row["sweep_id"]) if value]
    full_name = latest_by_name.get(reference) or match_prefix(reference, candidates, str(file), latest_by_name)
    return full_name, [row for row in rows if full_name in (row["signature"], row["sweep_id"])]


def name_and_file(words: Sequence[str], file: Path | None = None) -> tuple[str | None, Path | None]:
    """Splits a command's words into a signature or sweep, and a parquet file to take it from. Either may be None."""
    files = [Path(word) for word in words if _is_file_name(word)]
    names = [word for word in words if Path(word) not in files]
    if file:
        files.append(file)
    if len(names) > 1 or len(files) > 1:
        raise UsageError(
            f"{words[-1]} is one word too many. Name a signature or a sweep, a parquet file, or one of each."
        )
    return next(iter(names), None), next(iter(files), None)


def _is_file_name(word: str) -> bool:
    return word.endswith((".parquet", ".pq")) or ("/" in word and Path(word).is_file())


@contextmanager
def reading(file: Path | None) -> Iterator[None]:
    """Blames someone else's file for an error in using its rows.

    Its columns' types are checked as it is read, but not all that its JSON holds.
    """
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, ArithmeticError) as error:
        if file is None:
            raise
        raise UsageError(f"{file} holds a value that bench-runner does not write ({error!r}). Copy it again.") from None


def with_planned_columns(row: Row) -> Row:
    """A file's row with the columns that its config gives, where they were dropped from the file."""
    planned = planned_row(experiment_of(row), row["benchmark"], row["sweep_id"], row["position"])
    dropped = {name: value for name, value in planned.items() if value_of(row, name) is None}
    return row | cast(Row, dropped)
