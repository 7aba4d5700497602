"""Rows, samples and readings as Arrow tables, with the types of `columns.py`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

import numpy
import pyarrow

from bench_runner.specs.columns import COLUMNS, SAMPLE_COLUMNS, TELEMETRY_COLUMNS, ByColumn, Column
from bench_runner.store import fast_json
from bench_runner.store.rows import Entry, Row, flatten

Table = Any  # pyarrow has no type annotations
_TYPES = {
    "text": pyarrow.string(),
    "json": pyarrow.string(),
    "int": pyarrow.int64(),
    "float": pyarrow.float64(),
    "bool": pyarrow.bool_(),
    "time": pyarrow.timestamp("ms", "UTC"),
}
_ENCODERS: dict[str, Callable[[Any], Any]] = {"json": fast_json.dumps, "time": datetime.fromisoformat}
_LABEL = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())  # Text that millions of rows repeat is held once.


def _schema(columns: Iterable[Column], types: dict[str, Any]) -> Any:
    return pyarrow.schema([(column.name, types[column.kind]) for column in columns])


def results_schema(added: Iterable[Column]) -> Any:
    """`added` are the columns of plug-ins and swept keys."""
    return _schema([*COLUMNS.values(), *added], _TYPES)


SAMPLES = _schema(SAMPLE_COLUMNS, _TYPES | {"text": _LABEL})
TELEMETRY = _schema(TELEMETRY_COLUMNS, _TYPES | {"text": _LABEL})


def tables_of(batch: Sequence[Entry], added: Collection[Column]) -> list[Table]:
    return [results_table([entry.row for entry in batch], added), _samples_table(batch), _telemetry_table(batch)]


def results_table(batch: Sequence[Row], added: Collection[Column]) -> Table:
    rows = [flatten(row, added) for row in batch]
    for name in ("started_at", *(column.name for column in added if column.kind == "time")):
        for row in rows:
            row[name] = row.get(name) and datetime.fromisoformat(row[name])
    return pyarrow.Table.from_struct_array(pyarrow.array(rows, pyarrow.struct(results_schema(added))))


def table_of(lines: Sequence[ByColumn], columns: Collection[Column]) -> Table:
    return pyarrow.table({column.name: _array([line.get(column.name) for line in lines], column) for column in columns})


def _array(values: list[Any], column: Column) -> Any:
    if column.kind in _ENCODERS:
        values = [None if value is None else _ENCODERS[column.kind](value) for value in values]
    return pyarrow.array(values, _TYPES[column.kind])


def _samples_table(batch: Sequence[Entry]) -> Table:
    series = [
        ((*_owner(entry), stage, process), seconds)
        for entry in batch
        for process, by_stage in enumerate(entry.samples)
        for stage, seconds in by_stage.items()
    ]
    lengths = numpy.array([len(seconds) for _, seconds in series], int)
    iterations = numpy.arange(lengths.sum()) - numpy.repeat(lengths.cumsum() - lengths, lengths)
    times = numpy.fromiter(chain.from_iterable(seconds for _, seconds in series), float)
    return _long_table(SAMPLES, series, [iterations, times])


def _telemetry_table(batch: Sequence[Entry]) -> Table:
    series = [((*_owner(entry), metric), pairs) for entry in batch for metric, pairs in entry.telemetry.items()]
    readings = numpy.array([pair for _, pairs in series for pair in pairs], float).reshape(-1, 2)
    return _long_table(TELEMETRY, series, list(readings.T))


def _owner(entry: Entry) -> tuple[str, str, str]:
    return entry.row["signature"], entry.row["run_id"], entry.row["benchmark"]


def _long_table(schema: Any, series: Sequence[tuple[tuple[Any, ...], Sequence[Any]]], values: list[Any]) -> Table:
    """Each series' labels, repeated for each of its elements, and then `values`."""
    if not series:
        return schema.empty_table()
    owners = numpy.repeat(numpy.arange(len(series)), [len(elements) for _, elements in series])
    labels = zip(*(own for own, _ in series), strict=True)
    repeated = [pyarrow.array(own, field.type).take(owners) for own, field in zip(labels, schema, strict=False)]
    return pyarrow.table([*repeated, *values], schema=schema)
