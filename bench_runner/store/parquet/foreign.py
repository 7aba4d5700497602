"""Reads someone else's parquet files. Nothing in them is trusted."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import pyarrow
import pyarrow.parquet

from bench_runner.core.columns import COLUMNS, SAMPLE_COLUMNS, TELEMETRY_COLUMNS, Column, Figures, added_columns
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.store.comparison_columns import COMPARISON_COLUMNS
from bench_runner.store.json_files import FORMAT
from bench_runner.store.parquet.arrow_tables import Table, schema_of
from bench_runner.store.parquet.parquet_file import FORMAT_KEY
from bench_runner.store.rows import Entry

_IN_EVERY_ROW = ("signature", "benchmark", "config")
_IN_EVERY_COMPARISON = ("comparison_id", "started_at", "benchmark", "signature_a", "signature_b")
# Text that a CSV file turns into numbers, and which those still spell. A hash such as 0123 or 955717e8 is lost.
_WHOLE_NUMBERS = ("chunk_size", "predicted_largest_chunk", "cuda_visible_devices", "slurm_job_id", "slurm_gpus")
_DECIMALS = ("cuda_version",)

_RowKey = tuple[str, str]  # run and benchmark


def read_rows(path: Path, also_required: tuple[str, ...] = ()) -> list[Row]:
    """The rows of a results.parquet, also after pandas has filtered it or dropped columns from it."""
    table = _read(path, "results.parquet", (*_IN_EVERY_ROW, *also_required))
    filled = table.select([index for index, column in enumerate(table.columns) if column.null_count < len(column)])
    columns = [COLUMNS[name] for name in filled.column_names if name in COLUMNS]
    rows = []
    for number, line in enumerate(filled.to_pylist()):
        _decode_line(path, number, line, columns)
        try:
            plugin_columns = added_columns([line])
        except (ValueError, TypeError, AttributeError):
            raise UsageError(f"{path}: the added_columns of row {number} cannot be read.") from None
        _decode_line(path, number, line, plugin_columns.values())
        _require_values(path, number, line, _IN_EVERY_ROW)
        rows.append(cast(Row, {name: line.get(name) for name in (*COLUMNS, *plugin_columns)}))
    return rows


def comparisons_beside(path: Path) -> list[Figures]:
    """The lines of the comparisons.parquet that lies beside a results.parquet."""
    file = _beside(path, "comparisons.parquet")
    if file is None:
        return []
    lines = _read(file, "comparisons.parquet", _IN_EVERY_COMPARISON).to_pylist()
    for number, line in enumerate(lines):
        _decode_line(file, number, line, COMPARISON_COLUMNS.values())
        _require_values(file, number, line, _IN_EVERY_COMPARISON)
    return [{name: line.get(name) for name in COMPARISON_COLUMNS} for line in lines]


def with_series(path: Path, rows: Sequence[Row]) -> list[Entry]:
    """The rows with their samples and telemetry, from the files that lie beside `path`."""
    run_ids = {row["run_id"] for row in rows if row["run_id"]}

    samples: dict[_RowKey, dict[int, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    file = _beside(path, "samples.parquet")
    for series in _read_series(file, SAMPLE_COLUMNS, run_ids, labels=["process", "stage"], values=["time_s"]):
        samples[series["run_id"], series["benchmark"]][series["process"]][series["stage"]] = series["time_s_list"]

    telemetry: dict[_RowKey, dict[str, list[list[float]]]] = defaultdict(dict)
    file = _beside(path, "telemetry.parquet")
    for series in _read_series(file, TELEMETRY_COLUMNS, run_ids, labels=["metric"], values=["time_s", "value"]):
        readings = [list(pair) for pair in zip(series["time_s_list"], series["value_list"], strict=True)]
        telemetry[series["run_id"], series["benchmark"]][series["metric"]] = readings

    entries = []
    for row in rows:
        key = (row["run_id"], row["benchmark"])
        processes = [by_stage for _, by_stage in sorted(samples[key].items())]
        entries.append(Entry(row, processes, telemetry[key]))
    return entries


def _beside(path: Path, name: str) -> Path | None:
    """Another file of the same store. It goes with a results.parquet, and not with a copy under another name."""
    other = path.expanduser().with_name(name)
    return other if path.name == "results.parquet" and other.is_file() else None


def _read(path: Path, kind: str, required: Iterable[str]) -> Table:
    """The whole file. `kind` is the name that such a file has in a store."""
    try:
        with path.expanduser().open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist.") from None
    except IsADirectoryError:
        raise UsageError(f"{path} is a folder. Name the {kind} in it.") from None
    except (OSError, pyarrow.ArrowException):
        raise UsageError(f"{path} is not a parquet file, or is cut short. Copy {kind} again.") from None
    stated_format = (table.schema.metadata or {}).get(FORMAT_KEY, b"1")
    if not stated_format.isdigit() or int(stated_format) > FORMAT:
        raise UsageError(f"{path} needs a newer bench-runner.")
    for name in required:
        if name not in table.column_names:
            raise UsageError(f"{path} has no {name} column, so it is not a {kind} of bench-runner.")
    return table


def _read_series(
    path: Path | None, columns: Sequence[Column], run_ids: Collection[str], labels: list[str], values: list[str]
) -> list[dict[str, Any]]:
    """A line for each run, benchmark and `labels`. It has each of the columns `values` as a list named `NAME_list`."""
    if path is None:
        return []
    from pyarrow import compute

    keys = ["run_id", "benchmark", *labels]
    schema = schema_of(column for column in columns if column.name in (*keys, *values))
    try:
        table = _read(path, path.name, schema.names).select(schema.names).cast(schema).drop_null()
        table = table.filter(compute.is_in(table["run_id"], pyarrow.array(run_ids, pyarrow.string())))
        for name in values:
            table = table.filter(compute.is_finite(table[name]))
    except pyarrow.ArrowException:
        raise UsageError(f"{path} has a column of the wrong type. Copy it again, or move it away.") from None
    table = table.append_column("line", pyarrow.array(range(len(table)), pyarrow.int64()))
    groups = table.group_by(keys, use_threads=False)  # Threads would shuffle the samples.
    series = groups.aggregate([("line", "min"), *((name, "list") for name in values)])
    return list(series.sort_by("line_min").to_pylist())  # The groups come in the order of their hashes.


def _require_values(path: Path, number: int, line: Figures, names: Iterable[str]) -> None:
    for name in names:
        if line.get(name) is None:
            raise UsageError(f"{path}: row {number} has no {name}.")


def _decode_line(path: Path, number: int, line: Figures, columns: Iterable[Column]) -> None:
    """Turns these columns of a line, in place, into the values that a record has."""
    for column in columns:
        value = line.get(column.name)
        if value is None:
            continue
        try:
            line[column.name] = _decoded(value, column)
        except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
            message = f"{path}: the {column.name} of row {number} cannot be read."
            if column.kind == "text" and type(value) in (int, float):
                message += " It is a number, and must be text. If it came through CSV, read it with dtype=str."
            raise UsageError(message) from None


def _decoded(value: Any, column: Column) -> Any:
    """A cell's value in its column's type. pandas makes floats of whole numbers with gaps, and NaN of a gap."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if column.kind == "json":
        return json.loads(value, parse_constant=lambda name: None)
    if column.kind == "time":
        return _iso_time_in_utc(value)
    if column.kind == "bool" and value in (0, 1):
        return bool(value)
    if type(value) in (int, float) and column.name in _WHOLE_NUMBERS and value % 1 == 0:
        return str(int(value))
    if type(value) is float and column.name in _DECIMALS:
        return str(value)
    if not column.takes(value):
        raise ValueError
    return int(value) if column.kind == "int" else value


def _iso_time_in_utc(value: str | datetime) -> str:
    text = value if isinstance(value, str) else value.isoformat()
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return moment.astimezone(UTC).isoformat(timespec="milliseconds")
