"""Builds the parquet files from the records."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

import numpy
import pyarrow
import pyarrow.parquet

from bench_runner.results.columns import COLUMNS, SAMPLE_COLUMNS, TELEMETRY_COLUMNS, Column
from bench_runner.results.files import FORMAT, DamagedFile, replacing
from bench_runner.results.store import Store
from bench_runner.results.submission import Activity
from bench_runner.results.sweep import Sweep
from bench_runner.results.table import Entry, Row, RunIndex, flatten, index_runs, latest_entries, sweep_entries

_TYPES = {
    "text": pyarrow.string(),
    "json": pyarrow.string(),
    "int": pyarrow.int64(),
    "float": pyarrow.float64(),
    "bool": pyarrow.bool_(),
    "time": pyarrow.timestamp("ms", "UTC"),
}
_STATE_KEY = b"bench_runner.state"
_BATCH_ROWS = 2000
_MOST_ROUNDS = 3


@dataclass(frozen=True)
class _Listing:
    """What the store held at one moment."""

    sweeps: list[Sweep]
    activities: dict[str, Activity]
    index: RunIndex
    digest: bytes

    @classmethod
    def of(cls, store: Store) -> "_Listing":
        sweeps, activities = store.sweeps(), {}
        for sweep in sweeps:
            try:
                activities[sweep.id] = Activity.of(sweep)
            except DamagedFile as error:
                store.note_damage(error)
        live = [(key, one.is_claimed, [s.job.id for s in one.live_jobs]) for key, one in activities.items()]
        index = index_runs(store, store.signatures())
        digest = hashlib.sha256(repr((list(COLUMNS), live)).encode())
        for attempts in index.values():
            for signature, run_id in attempts:
                digest.update(f"{run_id} {store.record_path(signature, run_id).stat().st_size}".encode())
        return cls(sweeps, activities, index, digest.hexdigest().encode())


def collect(store: Store) -> int:
    """Rebuilds them all, and returns the number of rows."""
    listing = _Listing.of(store)
    for _ in range(_MOST_ROUNDS):
        count = _write(store, listing)
        # Another command may have written newer files meanwhile, which ours have just replaced.
        written, listing = listing, _Listing.of(store)
        if listing.digest == written.digest:
            break
    return count


def collect_if_stale(store: Store) -> None:
    digest = _Listing.of(store).digest
    try:
        schemas = [
            pyarrow.parquet.read_schema(path) for path in (store.results_path, store.samples_path, store.telemetry_path)
        ]
        if all((schema.metadata or {}).get(_STATE_KEY) == digest for schema in schemas):
            return
    except (OSError, pyarrow.ArrowException):
        pass
    collect(store)


def _entries(store: Store, listing: _Listing) -> Iterator[Entry]:
    planned = set()
    for sweep in listing.sweeps:
        try:
            yield from sweep_entries(store, sweep, listing.index, listing.activities.get(sweep.id))
            planned.add(sweep.id)
        except DamagedFile as error:
            store.note_damage(error)
    for key in sorted(listing.index):
        if key[0] not in planned:  # A record stands on its own, also without its sweep's folder.
            yield from latest_entries(store, listing.index[key]).values()


def _schema(columns: tuple[Column, ...], digest: bytes) -> Any:
    fields = [(column.name, _TYPES[column.kind]) for column in columns]
    return pyarrow.schema(fields, {_STATE_KEY: digest, b"bench_runner.format": str(FORMAT).encode()})


def _write(store: Store, listing: _Listing) -> int:
    results_schema = _schema(tuple(COLUMNS.values()), listing.digest)
    samples_schema = _schema(SAMPLE_COLUMNS, listing.digest)
    telemetry_schema = _schema(TELEMETRY_COLUMNS, listing.digest)
    entries, count = _entries(store, listing), 0
    with (
        replacing(store.results_path) as results_path,
        replacing(store.samples_path) as samples_path,
        replacing(store.telemetry_path) as telemetry_path,
        pyarrow.parquet.ParquetWriter(telemetry_path, telemetry_schema) as telemetry,
        pyarrow.parquet.ParquetWriter(results_path, results_schema) as results,
        pyarrow.parquet.ParquetWriter(samples_path, samples_schema) as samples,
    ):
        while batch := list(islice(entries, _BATCH_ROWS)):
            results.write_table(results_table([entry.row for entry in batch], listing.digest))
            if any(entry.samples for entry in batch):
                samples.write_table(_samples_table(batch, samples_schema))
            telemetry.write_table(_telemetry_table(batch, telemetry_schema))
            count += len(batch)
    return count


def results_table(batch: list[Row], digest: bytes = b"") -> Any:
    rows = list(map(flatten, batch))
    for row in rows:
        row["started_at"] = row["started_at"] and datetime.fromisoformat(row["started_at"])
    return pyarrow.Table.from_pylist(rows, _schema(tuple(COLUMNS.values()), digest))


def _telemetry_table(batch: list[Entry], schema: Any) -> Any:
    readings = [
        (entry.row["signature"], entry.row["run_id"], entry.row["benchmark"], metric, *pair)
        for entry in batch
        for metric, pairs in entry.telemetry.items()
        for pair in pairs
    ]
    return pyarrow.table(list(zip(*readings, strict=True)), schema=schema) if readings else schema.empty_table()


def _samples_table(batch: list[Entry], schema: Any) -> Any:
    series = [
        (entry.row | {"stage": stage, "process": process}, seconds)
        for entry in batch
        for process, by_stage in enumerate(entry.samples)
        for stage, seconds in by_stage.items()
    ]
    lengths = [len(seconds) for _, seconds in series]
    owners = numpy.repeat(numpy.arange(len(series)), lengths)
    columns = {
        name: pyarrow.array([labels[name] for labels, _ in series]).take(owners)
        for name in ("signature", "run_id", "benchmark", "stage", "process")
    }
    columns["iteration"] = numpy.concatenate([numpy.arange(length) for length in lengths])
    columns["time_s"] = numpy.concatenate([seconds for _, seconds in series])
    return pyarrow.Table.from_pydict(columns, schema)
