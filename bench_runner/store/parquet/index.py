"""Reads a large store through results.parquet, which takes a fraction of the time that its records do."""

from collections.abc import Iterator
from contextlib import closing, suppress

import pyarrow

from bench_runner.core.atomic import CannotWrite
from bench_runner.core.row import Row
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.parquet.arrow_tables import Table
from bench_runner.store.parquet.collect import collect
from bench_runner.store.parquet.inventory import Inventory, SweepFiles, list_sweeps, take_inventory
from bench_runner.store.parquet.parquet_file import StoredFile, UnreadableRows, row_ranges
from bench_runner.store.rows import sweep_entries
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep

_MAX_FROM_RECORDS = 3000  # experiments. If more would have to be read, the file is brought up to date first.


def statuses_by_sweep(store: Store) -> Iterator[tuple[Sweep, Activity, list[Row]]]:
    """Each sweep, oldest first, with its activity and its rows. The rows may have no column but `status`."""
    inventory = take_inventory(store)
    stored = _stored_statuses(store, inventory)
    outdated = [files for sweep_id, files in inventory.items() if sweep_id not in stored]
    if _is_slow_to_read(outdated) and _try_to_collect(store):
        inventory = take_inventory(store)
        stored = _stored_statuses(store, inventory)

    for sweep_id, files in inventory.items():
        if files.sweep is None:
            continue
        try:
            activity = files.activity or Activity.of(files.sweep)
            if sweep_id in stored and not files.sweep.is_grid:  # The file also has the points that left a grid.
                rows = [Row(status=status) for status in stored[sweep_id]]
            else:
                rows = [entry.row for entry in sweep_entries(store, files.sweep, files.run_index(), activity)]
        except DamagedFile as error:
            store.note_damage(error)
        else:
            yield files.sweep, activity, rows


def _stored_statuses(store: Store, inventory: Inventory) -> dict[str, list[str]]:
    """The statuses in results.parquet of each sweep that has not changed since the file was written."""
    with closing(StoredFile(store.results_path)) as file:
        if file.parts is None:
            return {}
        try:
            statuses = file.read(["status"])["status"].to_pylist()
        except UnreadableRows:
            return {}
    stored = {}
    for sweep_id, part in file.parts.items():
        files = inventory.get(sweep_id)
        if files and files.is_idle_since(part.stamp) and files.stamp == part.stamp and not part.damage:
            stored[sweep_id] = statuses[part.first : part.first + part.count]
    return stored


def whole_table(store: Store) -> Table | None:
    """The rows of every sweep. None for a small store, whose records are as quick to read, and for a read-only one."""
    store.check_exists()
    sweeps = list_sweeps(store)
    if not _is_slow_to_read(list(sweeps.values())) or not _try_to_collect(store):
        return None
    with closing(StoredFile(store.results_path)) as file, suppress(UnreadableRows):
        if file.parts is not None:
            table = file.read()  # It may also have the rows of records that have lost their sweep.
            ranges = row_ranges(file.parts[sweep_id] for sweep_id in sweeps if sweep_id in file.parts)
            return pyarrow.concat_tables([table.slice(rows.start, len(rows)) for rows in ranges])
    return None


def _is_slow_to_read(sweeps: list[SweepFiles]) -> bool:
    """Whether those of these sweeps that have stopped hold too many experiments to be read from their records."""
    experiments = 0
    for files in sweeps:
        if files.sweep and files.activity and not files.activity.is_live:
            with suppress(DamagedFile):
                experiments += len(files.sweep.experiments)
        if experiments > _MAX_FROM_RECORDS:
            return True
    return False


def _try_to_collect(store: Store) -> bool:
    try:
        collect(store)
    except CannotWrite:  # A store that may only be read is read from its records.
        return False
    return True
