"""Brings the parquet files up to date.

Only the sweeps that have changed are read from their records. The other rows are taken from the earlier files.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import groupby

from bench_runner.core.columns import Column
from bench_runner.store.parquet.arrow_tables import SAMPLES, TELEMETRY, results_schema
from bench_runner.store.parquet.comparisons_file import collect_comparisons
from bench_runner.store.parquet.inventory import Inventory, Stamp, list_sweeps, take_inventory
from bench_runner.store.parquet.ownership import keep_aside_what_records_lack
from bench_runner.store.parquet.parquet_file import Part, StoredFile, UnreadableRows, writing
from bench_runner.store.parquet.reading import ColumnsMissing, write_from_records
from bench_runner.store.store import Store

_MAX_ROUNDS = 3
_ABANDONED_AFTER_S = 3600


def collect(store: Store) -> int:
    """Updates all parquet files after a look at every record's size and time. Returns the number of rows."""
    parts = _update_until_settled(store, check_every_record=True)
    collect_comparisons(store)
    return sum(part.count for part in parts.values())


def refresh(store: Store) -> None:
    """Updates the parquet files for the sweeps that a command or a job has worked on since they were written."""
    _update_until_settled(store, check_every_record=False)


def _update_until_settled(store: Store, check_every_record: bool) -> dict[str, Part]:
    """Returns the parts of results.parquet."""
    for _ in range(_MAX_ROUNDS):
        with _stored_files(store) as files:
            results = files[0]
            stamps = _reusable_stamps(files, retry_damaged=check_every_record)
            inventory = take_inventory(store, trusted=None if check_every_record else stamps)
            current_stamps = {sweep_id: sweep.stamp for sweep_id, sweep in inventory.items()}
            if results.parts is not None and results.stamps == stamps == current_stamps:
                return results.parts
            parts = _rewrite(store, files, inventory, stamps or {})
        # A command that ended meanwhile may have written newer files, which these have just replaced.
        if not _was_worked_on_since(store, parts):
            break
        check_every_record = False
    return parts


@contextmanager
def _stored_files(store: Store) -> Iterator[list[StoredFile]]:
    """The files of results, samples and telemetry, in that order."""
    with (
        closing(StoredFile(store.results_path)) as results,
        closing(StoredFile(store.samples_path, SAMPLES)) as samples,
        closing(StoredFile(store.telemetry_path, TELEMETRY)) as telemetry,
    ):
        yield [results, samples, telemetry]


def _reusable_stamps(files: Sequence[StoredFile], retry_damaged: bool) -> dict[str, Stamp] | None:
    """The stamps of the sweeps whose rows may be taken from these files. None if the files cannot be used at all."""
    results, *others = files
    if results.parts is None:
        return None
    if any(file.stamps != results.stamps for file in others):  # A command was killed between two of them.
        return None
    # A record that could not be read may be readable now, with the same size and time.
    return {sweep_id: part.stamp for sweep_id, part in results.parts.items() if not (retry_damaged and part.damage)}


def _was_worked_on_since(store: Store, parts: dict[str, Part]) -> bool:
    return any(
        sweep_id not in parts or parts[sweep_id].stamp.activity != files.stamp.activity
        for sweep_id, files in list_sweeps(store).items()
    )


def _rewrite(
    store: Store, files: Sequence[StoredFile], inventory: Inventory, stamps: dict[str, Stamp]
) -> dict[str, Part]:
    """Replaces the files. A sweep that still has its stamp in `stamps` keeps the rows that it has in them."""
    keep_aside_what_records_lack(store, files, inventory)
    _remove_abandoned_files(store)
    columns = files[0].extra_columns
    while True:
        try:
            return _write(store, files, inventory, stamps, columns)
        except UnreadableRows:
            pass
        except ColumnsMissing as missing:  # A swept key's column has a value in the earlier rows too.
            columns = missing.needed
        if stamps:  # The next try reads every sweep from its records, some of which may be gone.
            stamps = {}
            inventory = take_inventory(store)
            keep_aside_what_records_lack(store, files, inventory)


def _write(
    store: Store, files: Sequence[StoredFile], inventory: Inventory, stamps: dict[str, Stamp], columns: list[Column]
) -> dict[str, Part]:
    def is_unchanged(sweep_id: str) -> bool:
        return inventory[sweep_id].stamp == stamps.get(sweep_id)

    schemas = (results_schema(columns), SAMPLES, TELEMETRY)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(writing(file.path, schema, columns))
            for file, schema in zip(files, schemas, strict=True)
        ]
        for are_unchanged, sweep_ids in groupby(inventory, key=is_unchanged):
            sweeps = {sweep_id: inventory[sweep_id] for sweep_id in sweep_ids}
            if are_unchanged:
                for writer, file in zip(writers, files, strict=True):
                    writer.copy(file, sweeps)
            else:
                write_from_records(store, sweeps, columns, writers)
        for writer in writers:  # so that a full disk shows before any file is replaced
            writer.flush()
    return writers[0].parts


def _remove_abandoned_files(store: Store) -> None:
    """Removes the temporary files of writers that were killed."""
    for path in store.root.glob(".*.parquet.*.tmp"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
