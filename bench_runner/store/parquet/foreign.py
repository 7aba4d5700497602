"""Reads someone else's parquet files. Nothing in them is trusted."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from bench_runner.core.columns import COLUMNS, SAMPLE_COLUMNS, TELEMETRY_COLUMNS, Column, Figures, added_columns
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.store.comparison_columns import COMPARISON_COLUMNS
from bench_runner.store.json_files import FORMAT
from bench_runner.store.parquet.arrow_tables import schema_of
from bench_runner.store.parquet.parquet_file import FORMAT_KEY
from bench_runner.store.rows import Entry

_OWNER = ["run_id", "benchmark"]
# Text that a CSV file turns into numbers, and which those still spell. A hash such as 0123 or 955717e8 is lost.
_WHOLE_NUMBERS = ("chunk_size", "predicted_largest_chunk", "cuda_visible_devices", "slurm_job_id", "slurm_gpus")
_DECIMALS = ("cuda_version",)


def _read(path: Path, kind: str, required: Iterable[str]) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist.") from None
    except IsADirectoryError:
        raise UsageError(f"{path} is a folder. Name the {kind} in it.") from None
    except (OSError, pyarrow.ArrowException):
        raise UsageError(f"{path} is not a parquet file, or is cut short. Copy {kind} again.") from None
    stated = (table.schema.metadata or {}).get(FORMAT_KEY, b"1")
    if not stated.isdigit() or int(stated) > FORMAT:
        raise UsageError(f"{path} needs a newer bench-runner.")
    for name in required:
        if name not in table.column_names:
            raise UsageError(f"{path} has no {name} column, so it is not a {kind} of bench-runner.")
    return table


def _decode(path: Path, number: int, line: Figures, columns: Iterable[Column]) -> None:
    for column in columns:
        if (value := line.get(column.name)) is not None:
            try:
                line[column.name] = _decoded(value, column)
            except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
                is_number = column.kind == "text" and type(value) in (int, float)
                hint = " It is a number, and must be text. If it came through CSV, read it with dtype=str." * is_number
                raise UsageError(f"{path}: the {column.name} of row {number} cannot be read.{hint}") from None


def _decoded(value: Any, column: Column) -> Any:
    """pandas turns whole numbers with gaps into floats, and may write a gap as NaN."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if column.kind == "json":
        return json.loads(value, parse_constant=lambda name: None)
    if column.kind == "time":
        moment = datetime.fromisoformat(value if isinstance(value, str) else value.isoformat())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat(timespec="milliseconds")
    if column.kind == "bool" and value in (0, 1):
        return bool(value)
    if type(value) in (int, float) and column.name in _WHOLE_NUMBERS and value % 1 == 0:
        return str(int(value))
    if type(value) is float and column.name in _DECIMALS:
        return str(value)
    if not column.takes(value):
        raise ValueError
    return int(value) if column.kind == "int" else value


def read_rows(path: Path, also_required: tuple[str, ...] = ()) -> list[Row]:
    """Also after pandas has filtered the file or dropped columns from it."""
    required = ("signature", "benchmark", "config", *also_required)
    table = _read(path, "results.parquet", required)
    filled = table.select([at for at, column in enumerate(table.columns) if column.null_count < len(column)])
    columns, rows = [COLUMNS[name] for name in filled.column_names if name in COLUMNS], []
    for number, line in enumerate(filled.to_pylist()):
        _decode(path, number, line, columns)
        try:
            added = added_columns([line])
        except (ValueError, TypeError, AttributeError):
            raise UsageError(f"{path}: the added_columns of row {number} cannot be read.") from None
        _decode(path, number, line, added.values())
        if missing := [name for name in required[:3] if line.get(name) is None]:
            raise UsageError(f"{path}: row {number} has no {missing[0]}.")
        rows.append({name: line.get(name) for name in (*COLUMNS, *added)})
    return rows


def read_comparisons(path: Path) -> list[Figures]:
    required = ("comparison_id", "started_at", "benchmark", "signature_a", "signature_b")
    lines = _read(path, "comparisons.parquet", required).to_pylist()
    for number, line in enumerate(lines):
        _decode(path, number, line, COMPARISON_COLUMNS.values())
        if missing := [name for name in required if line[name] is None]:
            raise UsageError(f"{path}: row {number} has no {missing[0]}.")
    return [{name: line.get(name) for name in COMPARISON_COLUMNS} for line in lines]


def _beside(path: Path, name: str) -> Path | None:
    """A store's other files go with its results.parquet, and not with a copy under another name."""
    other = path.expanduser().with_name(name)
    return other if path.name == "results.parquet" and other.is_file() else None


def comparisons_beside(path: Path) -> list[Figures]:
    return read_comparisons(other) if (other := _beside(path, "comparisons.parquet")) else []


def with_series(path: Path, rows: Sequence[Row]) -> list[Entry]:
    """With the samples and readings that lie beside the file."""
    samples: dict[tuple[str, str], dict[int, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    readings: dict[tuple[str, str], dict[str, list[list[float]]]] = defaultdict(dict)
    runs = {row["run_id"] for row in rows if row["run_id"]}
    for one in _series(_beside(path, "samples.parquet"), SAMPLE_COLUMNS, runs, ["process", "stage"], ["time_s"]):
        samples[one["run_id"], one["benchmark"]][one["process"]][one["stage"]] = one["time_s_list"]
    for one in _series(_beside(path, "telemetry.parquet"), TELEMETRY_COLUMNS, runs, ["metric"], ["time_s", "value"]):
        pairs = zip(one["time_s_list"], one["value_list"], strict=True)
        readings[one["run_id"], one["benchmark"]][one["metric"]] = list(map(list, pairs))
    keys = [(row["run_id"], row["benchmark"]) for row in rows]
    return [
        Entry(row, [own for _, own in sorted(samples[key].items())], readings[key])
        for row, key in zip(rows, keys, strict=True)
    ]


def _series(
    path: Path | None, columns: Sequence[Column], runs: Collection[str], by: list[str], values: list[str]
) -> list[dict[str, Any]]:
    if path is None:
        return []
    from pyarrow import compute

    schema = schema_of(one for one in columns if one.name in (*_OWNER, *by, *values))
    try:
        table = _read(path, path.name, schema.names).select(schema.names).cast(schema).drop_null()
        table = table.filter(compute.is_in(table["run_id"], pyarrow.array(runs, pyarrow.string())))
        for name in values:
            table = table.filter(compute.is_finite(table[name]))
    except pyarrow.ArrowException:
        raise UsageError(f"{path} has a column of the wrong type. Copy it again, or move it away.") from None
    found: list[dict[str, Any]] = (
        table.group_by([*_OWNER, *by], use_threads=False).aggregate([(name, "list") for name in values]).to_pylist()
    )
    return found
