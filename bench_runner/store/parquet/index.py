"""Reads a whole store through results.parquet, for each sweep whose records are still those that it was made from."""

from collections.abc import Iterator
from contextlib import closing, suppress

import pyarrow

from bench_runner.core.atomic import CannotWrite
from bench_runner.core.row import Row
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.parquet.arrow_tables import Table
from bench_runner.store.parquet.collect import collect
from bench_runner.store.parquet.inventory import NO_RECORDS, SweepFiles, activities, digests_of, listing_records
from bench_runner.store.parquet.parquet_file import CannotCopy, EarlierFile, Part
from bench_runner.store.rows import index_runs, sweep_entries
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep

_MOST_FROM_RECORDS = 3000  # experiments. With more that it lacks, the file is brought up to date first.


def _look(store: Store) -> tuple[dict[str, SweepFiles], dict[str, Part], Table]:
    """Every sweep, the parts of the file that are current, and its column of statuses."""
    with listing_records(store) as listed:
        sweeps = activities(store)
        with closing(EarlierFile(store.results_path)) as file, suppress(CannotCopy):
            if file.parts is not None:
                table, records = file.read(["status"]), digests_of(listed())
                current = {
                    key: part
                    for key, part in file.parts.items()
                    if key in sweeps and sweeps[key].is_idle_since(part.stamp) and not part.damage
                    if records.get(key, NO_RECORDS) == part.stamp.records
                }
                return sweeps, current, table
    return sweeps, {}, None


def _is_far_behind(sweeps: dict[str, SweepFiles], current: dict[str, Part]) -> bool:
    planned = 0
    for key, holding in sweeps.items():
        if key not in current and holding.sweep and holding.activity and not holding.activity.is_live:
            with suppress(DamagedFile):
                planned += len(holding.sweep.experiments)
        if planned > _MOST_FROM_RECORDS:
            return True
    return False


def _collected(store: Store) -> bool:
    """A store that may only be read is read from its records."""
    with suppress(CannotWrite):
        collect(store)
        return True
    return False


def statuses_by_sweep(store: Store) -> Iterator[tuple[Sweep, Activity, list[Row]]]:
    """Oldest first. The rows may have no other column."""
    sweeps, current, table = _look(store)
    if _is_far_behind(sweeps, current) and _collected(store):
        sweeps, current, table = _look(store)
    statuses, signatures = table["status"].to_pylist() if current else [], set[str]()
    for holding in (holding for key, holding in sweeps.items() if key not in current):
        with suppress(DamagedFile):
            signatures.update(one.signature for one in (holding.sweep.experiments if holding.sweep else ()))
    index = index_runs(store, signatures)
    for key, holding in sweeps.items():
        assert holding.sweep
        try:
            activity = holding.activity or Activity.of(holding.sweep)
            if part := current.get(key):
                rows = [{"status": status} for status in statuses[part.first : part.first + part.count]]
            else:
                rows = [entry.row for entry in sweep_entries(store, holding.sweep, index, activity)]
        except DamagedFile as error:
            store.note_damage(error)
        else:
            yield holding.sweep, activity, rows


def whole_table(store: Store) -> Table | None:
    """The rows of every sweep. None for a small store, whose records are as quick to read, and a read-only one."""
    store.check_exists()
    if not _is_far_behind(sweeps := activities(store), {}) or not _collected(store):
        return None
    with closing(EarlierFile(store.results_path)) as file, suppress(CannotCopy):
        if file.parts is not None:
            table, parts = file.read(), [file.parts[key] for key in sweeps if key in file.parts]
            if sum(part.count for part in parts) < len(table):  # It also has records that lost their sweep.
                table = pyarrow.concat_tables(
                    [table.slice(0, 0), *(table.slice(one.first, one.count) for one in parts)]
                )
            return table
    return None
