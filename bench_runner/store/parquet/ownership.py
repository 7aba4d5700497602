"""Keeps an update from overwriting a parquet file that holds more than the store's records do."""

from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from bench_runner.core.atomic import CannotWrite
from bench_runner.store.parquet.arrow_tables import Table
from bench_runner.store.parquet.inventory import NO_RECORDS, Inventory
from bench_runner.store.parquet.parquet_file import StoredFile
from bench_runner.store.store import Store
from bench_runner.store.sweep import new_id


class NotOurs(CannotWrite):
    """Someone else's file lies where the store keeps one of its parquet files."""

    def __init__(self, path: Path) -> None:
        reason = "it was not made from this store's records, so it is left as it is. Move it elsewhere"
        super().__init__(path, OSError(reason))


def keep_aside_what_records_lack(store: Store, files: Sequence[StoredFile], inventory: Inventory) -> None:
    """Renames each file that the records could not make again. The first is results.parquet.

    If one of them is someone else's, or the only copy, this raises before any is renamed.
    """
    has_lost_records = _has_lost_records(store, files[0], inventory)
    to_keep = [file for file in files if _may_hold_more(file, inventory) or has_lost_records]
    for file in to_keep:
        keep_aside(store, file.path)


def keep_aside(store: Store, path: Path) -> None:
    """Renames a file, and leaves a notice for the user."""
    new_path = path.with_name(f"{path.name}.kept-{new_id()}")
    try:
        path.rename(new_path)
    except FileNotFoundError:  # Another command has just done it.
        return
    except OSError as error:
        raise CannotWrite(new_path, error) from None
    store.notices.append(
        f"{path} was damaged or edited, or had rows that the store has no record of. It is kept as {new_path.name}."
    )


def _may_hold_more(file: StoredFile, sweep_ids: Collection[str]) -> bool:
    """Whether a file may hold something that these sweeps' records do not. Raises if all of it is someone else's."""
    if file.sweep_ids is not None:
        if file.sweep_ids and file.sweep_ids.isdisjoint(sweep_ids):
            raise NotOurs(file.path)
        return not file.sweep_ids.issubset(sweep_ids)

    # No release wrote it as it is, so only its rows can say whose it is.
    try:
        table = _read(file.path, ["sweep_id", "run_id"])
    except FileNotFoundError:
        return False
    except pyarrow.ArrowException:
        return True
    except OSError as error:
        if error.errno:
            raise CannotWrite(file.path, error) from None
        return True  # Arrow reports some damage in this way.
    with closing(StoredFile(file.path)) as as_it_is_now:
        if as_it_is_now.sweep_ids is not None:  # Another command has written it since it was opened.
            return False
    its_sweep_ids = {str(name).partition(".")[0] for column in table.columns for name in column.to_pylist()}
    if its_sweep_ids.isdisjoint(sweep_ids):
        raise NotOurs(file.path)
    return True


def _has_lost_records(store: Store, results: StoredFile, inventory: Inventory) -> bool:
    """Whether results.parquet has rows whose records are gone. Raises if the store has no record left at all."""
    stamps = results.stamps or {}
    changed = [
        sweep_id
        for sweep_id, files in inventory.items()
        if sweep_id in stamps and stamps[sweep_id].records not in (NO_RECORDS, files.stamp.records)
    ]
    if not changed:
        return False
    try:
        table = _read(results.path, ["sweep_id", "signature", "run_id"])
    except (OSError, pyarrow.ArrowException):  # Another command has moved it, or it is damaged, which is found later.
        return False
    rows = table.filter(pyarrow.compute.is_in(table["sweep_id"], pyarrow.array(changed))).drop_null().to_pylist()
    if all(store.record_path(row["signature"], row["run_id"]).exists() for row in rows):
        return False
    if all(files.stamp.records == NO_RECORDS for files in inventory.values()):
        raise CannotWrite(results.path, OSError("its records in xps/ are gone, so it is their only copy and is kept"))
    return True


def _read(path: Path, columns: list[str]) -> Table:
    with path.open("rb") as file:
        return pyarrow.parquet.ParquetFile(file).read(columns)
