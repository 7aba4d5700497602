"""Turns sweeps' records into Arrow tables, a portion at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow

from bench_runner.core.columns import Column, joined
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.parquet.arrow_tables import Table, tables_of
from bench_runner.store.parquet.inventory import SweepFiles
from bench_runner.store.rows import Entry
from bench_runner.store.store import Store
from bench_runner.store.swept import extra_columns

_PORTION, _BATCH = 1000, 250  # runs; and the rows that are held as Python objects at once
_WRONG_TYPE = (TypeError, ValueError, AttributeError, OverflowError)
Portion = list[tuple[str, SweepFiles]]  # sweeps, or ranges of their positions


@dataclass
class Read:
    """What a portion gave."""

    added: list[Column]  # If it needs more than it was given, it has no tables.
    tables: list[Table] = field(default_factory=list)
    counts: dict[str, list[int]] = field(default_factory=dict)  # each sweep's rows in each table
    damage: dict[str, list[str]] = field(default_factory=dict)


def in_portions(holdings: Iterable[tuple[str, SweepFiles]]) -> Iterator[Portion]:
    portion: Portion = []
    runs = 0
    for key, holding in holdings:
        for piece in _cut(holding):
            portion.append((key, piece))
            if (runs := runs + max(len(piece.files or ()), len(piece.positions or ()), 1)) >= _PORTION:
                yield portion
                portion, runs = [], 0
    if portion:
        yield portion


def _cut(holding: SweepFiles) -> Iterator[SweepFiles]:
    if (count := holding.count_if_large()) <= _PORTION:
        yield holding
        return
    files = defaultdict(list)
    for file in holding.files or ():
        position = file.split(".")[1]
        files[int(position) // _PORTION if position.isdecimal() else -1].append(file)
    for first in range(0, count, _PORTION):
        yield replace(holding, files=files[first // _PORTION], positions=range(first, first + _PORTION))


def read_portion(root: Path, portion: Portion, added: list[Column]) -> Read:
    stores = {key: Store(root) for key, _ in portion}  # each of which notes one sweep's damage
    read, batch, pieces = Read(added, counts={key: [0, 0, 0] for key in stores}), list[tuple[str, Entry]](), []

    def convert() -> None:
        read.added = list(joined([*read.added, *extra_columns([entry.row for _, entry in batch]).values()]).values())
        if read.added == added:
            fitting, tables = _tables(stores, batch, added)
            pieces.append(tables)
            for key, entry in fitting:
                counts = read.counts[key]
                counts[0] += 1
                counts[1] += sum(len(seconds) for process in entry.samples for seconds in process.values())
                counts[2] += sum(map(len, entry.telemetry.values()))
        batch.clear()

    for key, holding in portion:
        for entry in holding.entries(stores[key]):
            batch.append((key, entry))
            if len(batch) == _BATCH:
                convert()
    if batch or not pieces:
        convert()
    read.tables = [pyarrow.concat_tables(own) for own in zip(*pieces, strict=True)]
    read.damage = {key: list(store.damaged) for key, store in stores.items()}
    return read


def _tables(
    stores: dict[str, Store], batch: Sequence[tuple[str, Entry]], added: list[Column]
) -> tuple[Sequence[tuple[str, Entry]], list[Table]]:
    """A record that holds a value of the wrong type is noted and left out."""
    try:
        return batch, tables_of([entry for _, entry in batch], added)
    except _WRONG_TYPE:
        fitting = []
        for key, entry in batch:
            try:
                tables_of([entry], added)
                fitting.append((key, entry))
            except _WRONG_TYPE:
                path = stores[key].record_path(entry.row["signature"], entry.row["run_id"])
                stores[key].note_damage(DamagedFile(path, "is damaged: a value in it has the wrong type"))
        return fitting, tables_of([entry for _, entry in fitting], added)
