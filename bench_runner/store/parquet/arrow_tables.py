"""Rows, samples and telemetry readings as Arrow tables, with the types of `core/columns.py`."""

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias

import numpy
import pyarrow
import pydantic_core

from bench_runner.core.columns import COLUMNS, SAMPLE_COLUMNS, TELEMETRY_COLUMNS, Column, Figures, Kind
from bench_runner.core.row import Row, value_of
from bench_runner.store.rows import Entry
from bench_runner.store.swept import swept_cell

# pyarrow has no type annotations.
Table: TypeAlias = Any
Schema: TypeAlias = Any
Array: TypeAlias = Any

_TYPES = {
    "text": pyarrow.string(),
    "json": pyarrow.string(),
    "int": pyarrow.int64(),
    "float": pyarrow.float64(),
    "bool": pyarrow.bool_(),
    "time": pyarrow.timestamp("ms", "UTC"),
}
# Text that millions of samples repeat is held once.
_LONG_TABLE_TYPES = _TYPES | {"text": pyarrow.dictionary(pyarrow.int32(), pyarrow.string())}


def schema_of(columns: Iterable[Column], types: dict[str, Any] = _TYPES) -> Schema:
    return pyarrow.schema([(column.name, types[column.kind]) for column in columns])


def results_schema(extra_columns: Iterable[Column]) -> Schema:
    """The schema of results.parquet, with the columns of plug-ins and swept keys at its end."""
    return schema_of([*COLUMNS.values(), *extra_columns])


SAMPLES = schema_of(SAMPLE_COLUMNS, _LONG_TABLE_TYPES)
TELEMETRY = schema_of(TELEMETRY_COLUMNS, _LONG_TABLE_TYPES)


def tables_of(entries: Sequence[Entry], extra_columns: Collection[Column]) -> list[Table]:
    """The tables of results, samples and telemetry, in that order."""
    rows = [entry.row for entry in entries]
    return [results_table(rows, extra_columns), _samples_table(entries), _telemetry_table(entries)]


def table_lengths(entry: Entry) -> tuple[int, int, int]:
    """How many rows an entry has in each of `tables_of`."""
    samples = sum(len(seconds) for process in entry.samples for seconds in process.values())
    readings = sum(map(len, entry.telemetry.values()))
    return 1, samples, readings


def results_table(rows: Sequence[Row], extra_columns: Collection[Column]) -> Table:
    if not rows:
        return results_schema(extra_columns).empty_table()
    by_column = zip(*map(itemgetter(*COLUMNS), rows), strict=True)
    arrays = {
        column.name: _array(values, column.kind) for column, values in zip(COLUMNS.values(), by_column, strict=True)
    }
    for column in extra_columns:
        if column.is_key:
            cells = [swept_cell(row, column) for row in rows]
        else:
            cells = [value_of(row, column.name) for row in rows]
        arrays[column.name] = _array(cells, column.kind)
    return pyarrow.table(arrays)


def table_of(lines: Sequence[Figures], columns: Collection[Column]) -> Table:
    """The table of any lines that have these columns, such as comparisons."""
    return pyarrow.table(
        {column.name: _array([line[column.name] for line in lines], column.kind) for column in columns}
    )


def _array(values: Sequence[Any], kind: Kind) -> Array:
    if not values or (values[0] is None and values.count(None) == len(values)):
        return _nulls(len(values), kind)
    if kind == "json":
        values = [None if value is None else _json_text(value) for value in values]
    elif kind == "time":
        values = [None if value is None else datetime.fromisoformat(value) for value in values]
    return pyarrow.array(values, _TYPES[kind])


def _json_text(value: object) -> str:
    try:
        return pydantic_core.to_json(value).decode()
    except ValueError:  # Lone surrogates stand for a file name which is not UTF-8. Their escapes are valid JSON.
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        return text.encode(errors="backslashreplace").decode()


@lru_cache(32)
def _nulls(count: int, kind: Kind) -> Array:
    """An empty column. Most columns of a row are empty, so they share their memory."""
    return pyarrow.nulls(count, _TYPES[kind])


def _samples_table(entries: Sequence[Entry]) -> Table:
    labels = []
    series = []
    for entry in entries:
        for process, by_stage in enumerate(entry.samples):
            for stage, seconds in by_stage.items():
                labels.append((*_row_labels(entry.row), stage, process))
                series.append(seconds)
    lengths = [len(seconds) for seconds in series]
    iterations = numpy.fromiter(chain.from_iterable(map(range, lengths)), numpy.int64)
    times = numpy.fromiter(chain.from_iterable(series), float)
    return _long_table(SAMPLES, labels, lengths, [iterations, times])


def _telemetry_table(entries: Sequence[Entry]) -> Table:
    labels = []
    series = []
    for entry in entries:
        for metric, readings in entry.telemetry.items():
            labels.append((*_row_labels(entry.row), metric))
            series.append(readings)
    lengths = [len(readings) for readings in series]
    times, values = numpy.array(list(chain.from_iterable(series)), float).reshape(-1, 2).T
    return _long_table(TELEMETRY, labels, lengths, [times, values])


def _row_labels(row: Row) -> tuple[str, str, str]:
    return row["signature"], row["run_id"], row["benchmark"]


def _long_table(
    schema: Schema, labels: Sequence[tuple[object, ...]], lengths: Sequence[int], value_columns: list[Array]
) -> Table:
    """A table with a row for each element of each series: first its series' labels, and then `value_columns`."""
    if not labels:
        return schema.empty_table()
    series_of_row = numpy.repeat(numpy.arange(len(labels)), lengths)
    label_columns = [
        pyarrow.array(values, field.type).take(series_of_row)
        for values, field in zip(zip(*labels, strict=True), schema, strict=False)
    ]
    return pyarrow.table([*label_columns, *value_columns], schema=schema)
