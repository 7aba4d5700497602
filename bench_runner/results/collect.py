"""Brings the parquet files up to date. Only the sweeps that have changed are read from their records."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import islice

from bench_runner.results import arrow_tables
from bench_runner.results.files import DamagedFile, remove_abandoned
from bench_runner.results.inventory import Holding, activities, take_inventory
from bench_runner.results.parquet_file import CannotCopy, EarlierFile, NextFile, Part, next_file
from bench_runner.results.store import Store
from bench_runner.results.table import Entry

_BATCH_ROWS = 1000
_MOST_ROUNDS = 3


def collect(store: Store) -> int:
    """Checks every record's size and time, and returns the number of rows."""
    return _collect(store, is_thorough=True)


def refresh(store: Store) -> None:
    """Looks only at the records of sweeps that a command or a job has worked on since the files were written."""
    _collect(store, is_thorough=False)


def _collect(store: Store, is_thorough: bool) -> int:
    for _ in range(_MOST_ROUNDS):
        try:
            inventory, count, has_written = _update(store, is_thorough, may_copy=True)
        except CannotCopy:
            inventory, count, has_written = _update(store, is_thorough=True, may_copy=False)
        # A command that ended meanwhile may have written newer files, which ours have just replaced.
        if not has_written or all(
            key in inventory and inventory[key].stamp.activity == holding.stamp.activity
            for key, holding in activities(store).items()
        ):
            break
        is_thorough = False
    return count


def _update(store: Store, is_thorough: bool, may_copy: bool) -> tuple[dict[str, Holding], int, bool]:
    """Returns what the files now stand for, their rows, and whether they had to be written."""
    with ExitStack() as stack:
        earlier = [
            stack.enter_context(closing(EarlierFile(path, schema)))
            for path, schema in (
                (store.results_path, arrow_tables.RESULTS),
                (store.samples_path, arrow_tables.SAMPLES),
                (store.telemetry_path, arrow_tables.TELEMETRY),
            )
        ]
        known = _shared_parts(earlier) if may_copy else None
        stamps = None if known is None else {key: part.stamp for key, part in known.items()}
        inventory = take_inventory(store, None if is_thorough else stamps)
        kept = {
            key: part for key, part in (known or {}).items() if key in inventory and inventory[key].stamp == part.stamp
        }
        count = sum(part.count for part in kept.values())
        if is_thorough:
            store.damaged.update((message, None) for part in kept.values() for message in part.damage)
        if known is not None and len(kept) == len(inventory) == len(known):
            return inventory, count, False
        remove_abandoned(store.root)
        files = [stack.enter_context(next_file(file)) for file in earlier]
        for key, holding in inventory.items():
            if key in kept:
                for file in files:
                    file.copy_part(key)
            else:
                count += _read_part(store, key, holding, files)
        for file in files:
            file.start_closing()
    return inventory, count, True


def _shared_parts(files: Sequence[EarlierFile]) -> dict[str, Part] | None:
    """The first file's, if all stand for the same. A command may have been killed between two of them."""
    stamps = [None if file.parts is None else {key: part.stamp for key, part in file.parts.items()} for file in files]
    return files[0].parts if all(own == stamps[0] for own in stamps) else None


def _read_part(store: Store, key: str, holding: Holding, files: Sequence[NextFile]) -> int:
    own, count = Store(store.root), 0  # which notes this sweep's damage alone
    entries = holding.entries(own)
    while batch := list(islice(entries, _BATCH_ROWS)):
        tables = _tables(own, batch)
        for file, table in zip(files, tables, strict=True):
            file.add(table)
        count += len(tables[0])
    for file in files:
        file.end_part(key, holding.stamp, list(own.damaged))
    store.damaged |= own.damaged
    return count


def _tables(store: Store, batch: list[Entry]) -> list[arrow_tables.Table]:
    """A record that holds a value of the wrong type is noted and left out."""
    try:
        return arrow_tables.tables_of(batch)
    except (TypeError, ValueError, AttributeError, OverflowError):
        fitting = []
        for entry in batch:
            try:
                arrow_tables.tables_of([entry])
                fitting.append(entry)
            except (TypeError, ValueError, AttributeError, OverflowError):
                path = store.record_path(entry.row["signature"], entry.row["run_id"])
                store.note_damage(DamagedFile(path, "is damaged: a value in it has the wrong type"))
        return arrow_tables.tables_of(fitting)
