"""Reads sweeps' records into the parquet files, a batch of rows at a time."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from bench_runner.core.columns import Column, joined
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.parquet.arrow_tables import table_lengths, tables_of
from bench_runner.store.parquet.inventory import Inventory, SweepFiles
from bench_runner.store.parquet.parquet_file import FileWriter
from bench_runner.store.rows import Entry, latest_entries, sweep_entries
from bench_runner.store.store import Store
from bench_runner.store.swept import extra_columns

_BATCH_SIZE = 250  # the rows that are held as Python objects at once
_WRONG_TYPE = (TypeError, ValueError, AttributeError, OverflowError)

_Batch = Sequence[tuple[str, Entry]]  # each entry with its sweep's id


class ColumnsMissing(Exception):
    """A row has a plug-in's column or a swept key that the tables lack, or have with too narrow a type."""

    def __init__(self, needed: list[Column]) -> None:
        self.needed = needed


def write_from_records(store: Store, sweeps: Inventory, columns: list[Column], writers: Sequence[FileWriter]) -> None:
    """Gives these sweeps' rows to the writers of results, samples and telemetry.

    Raises `ColumnsMissing` unless `columns` has all extra columns that the rows need.
    """
    stores = {sweep_id: Store(store.root) for sweep_id in sweeps}  # Each notes the damage of one sweep.
    entries = ((sweep_id, entry) for sweep_id, files in sweeps.items() for entry in _entries(stores[sweep_id], files))
    counts = {sweep_id: [0] * len(writers) for sweep_id in sweeps}
    needed = columns
    with _garbage_collector_paused():
        while batch := list(islice(entries, _BATCH_SIZE)):
            needed = list(joined([*needed, *extra_columns([entry.row for _, entry in batch]).values()]).values())
            if needed != columns:  # Later batches may need more still, and one more pass is to be enough.
                continue
            for sweep_id, entry in _write_batch(stores, batch, columns, writers):
                for number, length in enumerate(table_lengths(entry)):
                    counts[sweep_id][number] += length
    if needed != columns:
        raise ColumnsMissing(needed)

    for sweep_id, files in sweeps.items():
        damaged = stores[sweep_id].damaged
        store.damaged |= damaged
        for writer, count in zip(writers, counts[sweep_id], strict=True):
            writer.add_part(sweep_id, files.stamp, count, list(damaged))


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Records hold no cycles, and looking for them would take a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _write_batch(
    stores: dict[str, Store], batch: _Batch, columns: list[Column], writers: Sequence[FileWriter]
) -> _Batch:
    """Returns the entries that were written."""
    try:
        tables = tables_of([entry for _, entry in batch], columns)
    except _WRONG_TYPE:
        batch = _without_wrong_types(stores, batch, columns)
        tables = tables_of([entry for _, entry in batch], columns)
    for writer, table in zip(writers, tables, strict=True):
        writer.add_rows(table)
    return batch


def _entries(store: Store, files: SweepFiles) -> Iterator[Entry]:
    index = files.run_index()
    if files.sweep:
        # A copy, since a sweep keeps its plan once it has read it, and a store's plans need not all fit in memory.
        sweep = replace(files.sweep)
        try:
            yield from sweep_entries(store, sweep, index, files.activity, with_former=True)
            return
        except DamagedFile as error:
            store.note_damage(error)
    for attempts in index.values():  # A record stands on its own, also without its sweep's plan.
        yield from latest_entries(store, attempts).values()


def _without_wrong_types(stores: dict[str, Store], batch: _Batch, columns: list[Column]) -> list[tuple[str, Entry]]:
    """The entries that Arrow takes. The record of each other one is noted as damaged."""
    taken = []
    for sweep_id, entry in batch:
        try:
            tables_of([entry], columns)
        except _WRONG_TYPE:
            store = stores[sweep_id]
            path = store.record_path(entry.row["signature"], entry.row["run_id"])
            store.note_damage(DamagedFile(path, "is damaged: a value in it has the wrong type"))
        else:
            taken.append((sweep_id, entry))
    return taken
