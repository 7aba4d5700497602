"""Whether a file in the place of one of the store's parquet files may be replaced."""

from collections.abc import Collection, Mapping
from pathlib import Path

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from bench_runner.core.atomic import CannotWrite
from bench_runner.store.parquet.inventory import NO_RECORDS, SweepFiles
from bench_runner.store.parquet.parquet_file import EarlierFile
from bench_runner.store.store import Store
from bench_runner.store.sweep import new_id


class NotOurs(CannotWrite):
    def __init__(self, path: Path) -> None:
        reason = "it was not made from this store's records, so it is left as it is. Move it elsewhere"
        super().__init__(path, OSError(reason))


def holds_more(file: EarlierFile, sweeps: Collection[str]) -> bool:
    """Whether it may hold something that the records of these sweeps do not. Raises if all of it is someone else's."""
    if (held := file.sweeps) is None:
        try:
            with file.path.open("rb") as opened:
                table = pyarrow.parquet.ParquetFile(opened).read(["sweep_id", "run_id"])
        except FileNotFoundError:
            return False
        except pyarrow.ArrowException:
            return True
        except OSError as error:
            if error.errno:
                raise CannotWrite(file.path, error) from None
            return True  # Arrow reports some damage in this way.
        held = {str(name).partition(".")[0] for column in table.columns for name in column.to_pylist()}
        if held.isdisjoint(sweeps):
            raise NotOurs(file.path)
        return True
    if held and held.isdisjoint(sweeps):
        raise NotOurs(file.path)
    return not held.issubset(sweeps)


def has_lost_records(store: Store, results: EarlierFile, inventory: Mapping[str, SweepFiles]) -> bool:
    """Whether it has rows whose records are gone. Raises if the store has no record left at all."""
    parts = results.parts or {}
    changed = {
        key: holding
        for key, holding in inventory.items()
        if key in parts and parts[key].stamp.records not in (NO_RECORDS, holding.stamp.records)
    }
    if not changed:
        return False
    try:
        with results.path.open("rb") as opened:
            table = pyarrow.parquet.ParquetFile(opened).read(["sweep_id", "signature", "run_id"])
    except (OSError, pyarrow.ArrowException):  # Another command has moved it, or it is damaged, which is found later.
        return False
    rows = table.filter(pyarrow.compute.is_in(table["sweep_id"], pyarrow.array(list(changed)))).drop_null().to_pylist()
    if all(store.record_path(row["signature"], row["run_id"]).exists() for row in rows):
        return False
    if all(holding.stamp.records == NO_RECORDS for holding in inventory.values()):
        raise CannotWrite(results.path, OSError("its records in xps/ are gone, so it is their only copy and is kept"))
    return True


def keep_aside(path: Path) -> str | None:
    """Returns what to tell the user."""
    kept = path.with_name(f"{path.name}.kept-{new_id()}")
    try:
        path.rename(kept)
    except FileNotFoundError:  # Another command has just done it.
        return None
    except OSError as error:
        raise CannotWrite(kept, error) from None
    return f"{path} was damaged or edited, or had rows that the store has no record of. It is kept as {kept.name}."
