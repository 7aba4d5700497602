"""Rows, samples and readings as Arrow tables, with the types of `columns.py`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy
import pyarrow

from bench_runner.core.columns import COLUMNS, SAMPLE_COLUMNS, TELEMETRY_COLUMNS, Column, Figures
from bench_runner.core.row import Row
from bench_runner.store import fast_json
from bench_runner.store.rows import Entry
from bench_runner.store.swept import swept_cell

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
_standard_values = itemgetter(*COLUMNS)
_LABEL = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())  # Text that millions of rows repeat is held once.


def schema_of(columns: Iterable[Column], types: dict[str, Any] = _TYPES) -> Any:
    return pyarrow.schema([(column.name, types[column.kind]) for column in columns])


def results_schema(added: Iterable[Column]) -> Any:
    """`added` are the columns of plug-ins and swept keys."""
    return schema_of([*COLUMNS.values(), *added])


SAMPLES = schema_of(SAMPLE_COLUMNS, _TYPES | {"text": _LABEL})
TELEMETRY = schema_of(TELEMETRY_COLUMNS, _TYPES | {"text": _LABEL})


def tables_of(batch: Sequence[Entry], added: Collection[Column]) -> list[Table]:
    return [results_table([entry.row for entry in batch], added), _samples_table(batch), _telemetry_table(batch)]


def results_table(batch: Sequence[Row], added: Collection[Column]) -> Table:
    standard = zip(*map(_standard_values, batch), strict=True) if batch else [()] * len(COLUMNS)
    extra = ([swept_cell(row, one) if one.is_key else row.get(one.name) for row in batch] for one in added)
    return _table([*COLUMNS.values(), *added], [*standard, *extra])


def table_of(lines: Sequence[Figures], columns: Collection[Column]) -> Table:
    return _table(columns, [[line[column.name] for line in lines] for column in columns])


def _table(columns: Collection[Column], values: Sequence[Sequence[Any]]) -> Table:
    return pyarrow.table({column.name: _array(own, column.kind) for column, own in zip(columns, values, strict=True)})


def _array(values: Sequence[Any], kind: str) -> Any:
    if not values or (values[0] is None and values.count(None) == len(values)):  # as most columns of a row are
        return _nulls(len(values), kind)
    if encode := _ENCODERS.get(kind):
        values = [None if value is None else encode(value) for value in values]
    return pyarrow.array(values, _TYPES[kind])


@lru_cache(32)
def _nulls(count: int, kind: str) -> Any:
    return pyarrow.nulls(count, _TYPES[kind])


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
