"""Whether a file in the place of one of the store's parquet files may be replaced."""

from collections.abc import Collection
from pathlib import Path

import pyarrow
import pyarrow.parquet

from bench_runner.files.atomic import CannotWrite
from bench_runner.store.parquet.parquet_file import EarlierFile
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
