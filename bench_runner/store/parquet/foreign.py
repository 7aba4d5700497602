"""Reads someone else's results.parquet. Nothing in it is trusted."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet

from bench_runner.errors import UsageError
from bench_runner.specs.columns import COLUMNS
from bench_runner.store.json_files import FORMAT
from bench_runner.store.parquet.parquet_file import FORMAT_KEY
from bench_runner.store.rows import Row


def read_rows(path: Path, also_required: tuple[str, ...] = ()) -> list[Row]:
    """Also after pandas has filtered the file or dropped columns from it."""
    try:
        with path.expanduser().open("rb") as file:
            table = pyarrow.parquet.read_table(file)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist.") from None
    except IsADirectoryError:
        raise UsageError(f"{path} is a folder. Name the results.parquet in it.") from None
    except (OSError, pyarrow.ArrowException):
        raise UsageError(f"{path} is not a parquet file, or is cut short. Copy results.parquet again.") from None
    if int((table.schema.metadata or {}).get(FORMAT_KEY, FORMAT)) > FORMAT:
        raise UsageError(f"{path} needs a newer bench-runner.")
    for name in ("signature", "benchmark", "config", *also_required):
        if name not in table.column_names:
            raise UsageError(f"{path} has no {name} column, so it is not a results.parquet of bench-runner.")
    rows = [dict.fromkeys(COLUMNS) | row for row in table.to_pylist()]
    for number, row in enumerate(rows):
        for name, column in COLUMNS.items():
            if row[name] is None:
                continue
            try:
                if column.kind == "json":
                    row[name] = json.loads(row[name])
                elif column.kind == "time":
                    row[name] = row[name].isoformat(timespec="milliseconds")
                elif column.kind == "int":
                    row[name] = int(row[name])  # pandas turns whole numbers with gaps into floats
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise UsageError(f"{path}: the {name} of row {number} cannot be read.") from None
    return rows
