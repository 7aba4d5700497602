"""Merges someone else's rows into the store, as records of sweeps that are marked as imported.

Two copies of a store may both have been resumed, so that different runs have the same id. The imported run then goes
into a fork: a sweep whose id is the original's with `-fork1` or the like. A sweep and its forks are a family.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bench_runner.core.columns import IDENTITY, Figures
from bench_runner.store.comparisons import comparison_path, save_comparison
from bench_runner.store.json_files import DamagedFile, names_in
from bench_runner.store.record import Record, Result, RunId, now
from bench_runner.store.rows import Entry, experiment_of, index_runs
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep

_FORK_SUFFIX = re.compile(r"-fork\d+$")
_NOT_IN_VALUES = {column.name for column in IDENTITY} - {"imported_from", "cause"}


@dataclass
class Merged:
    """What an import added. It is the object of `import --format json`."""

    rows: int = 0
    comparisons: int = 0
    known_rows: int = 0  # that the store had already, or has later attempts at
    sweeps: list[str] = field(default_factory=list)


class _ResultKey(NamedTuple):
    """What tells a result from any other of its family."""

    position: int
    benchmark: str
    started_at: str | None  # None in a cancelled row


def merge(store: Store, entries: Sequence[Entry], comparisons: Sequence[Figures], source: str) -> Merged:
    """Adds the entries and comparisons that the store lacks. `source` is the file that they came from."""
    by_sweep = defaultdict(list)
    for entry in entries:
        by_sweep[entry.row["sweep_id"]].append(entry)
    merger = _Merger(store, {entry.row["signature"] for entry in entries}, source)
    for sweep_id, sweep_entries in by_sweep.items():
        merger.add_to_family(_FORK_SUFFIX.sub("", sweep_id), sweep_entries)

    merged = merger.merged
    merged.known_rows = len(entries) - merged.rows
    for comparison in comparisons:
        if not comparison_path(store, comparison).exists():
            save_comparison(store, comparison)
            merged.comparisons += 1
    return merged


class _Merger:
    """Writes imported entries as records, and keeps track of the store's runs and families while it does."""

    def __init__(self, store: Store, signatures: set[str], source: str) -> None:
        self.merged = Merged()
        self._store = store
        self._source = source
        self._runs = index_runs(store, signatures)
        self._families: dict[str, list[str]] = defaultdict(list)
        for sweep_id in {*names_in(store.sweeps_dir), *(sweep_id for sweep_id, _ in self._runs)}:
            self._families[_FORK_SUFFIX.sub("", sweep_id)].append(sweep_id)

    def add_to_family(self, original_id: str, entries: Sequence[Entry]) -> None:
        """Adds each new entry to the first sweep of the family that has room for it."""
        family = self._families[original_id]
        positions = {entry.row["position"] for entry in entries}
        stored = {key for sweep_id in family for position in positions for key in self._stored_keys(sweep_id, position)}
        pending = _new_entries(entries, stored)
        fork_ids = [f"{original_id}-fork{number}" for number in range(1, len(family) + len(pending) + 1)]
        for sweep_id in (original_id, *fork_ids):
            if not pending:
                break
            refused = self._add_to_sweep(sweep_id, pending)
            if len(refused) < len(pending):
                self.merged.rows += len(pending) - len(refused)
                self.merged.sweeps.append(sweep_id)
                family.append(sweep_id)
            # What its owner never finished is no reason for a fork.
            pending = [entry for entry in refused if entry.row["run_id"]]

    def _stored_keys(self, sweep_id: str, position: int) -> Iterator[_ResultKey]:
        for signature, run_id in self._runs.get((sweep_id, position), ()):
            record = self._stored_record(signature, run_id)
            if record:
                yield from (_ResultKey(position, result.benchmark, result.started_at) for result in record.results)

    def _stored_record(self, signature: str, run_id: RunId) -> Record | None:
        try:
            return Record.load(self._store.record_path(signature, run_id))
        except DamagedFile:
            return None

    def _sweep_for(self, sweep_id: str, entries: Sequence[Entry]) -> Sweep:
        folder = self._store.sweeps_dir / sweep_id
        if (folder / "sweep.json").exists():
            return Sweep.load(folder)
        created_at = min((entry.row["started_at"] for entry in entries if entry.row["started_at"]), default=now())
        return Sweep.create_imported(folder, entries[0].row["sweep_name"], created_at, self._source)

    def _add_to_sweep(self, sweep_id: str, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries whose place in that sweep is taken. A sweep that ran in this store takes none."""
        sweep = self._sweep_for(sweep_id, entries)
        if sweep.imported is None:
            return list(entries)
        refused = []
        with sweep.claimed():
            plan, cancelled = sweep.imported_plan()
            records: dict[tuple[str, RunId], Record] = {}
            for entry in entries:
                row = entry.row
                planned = plan.setdefault(row["position"], experiment_of(row))
                if planned.signature != row["signature"]:
                    is_added = False
                elif row["run_id"]:
                    is_added = self._add_result(records, sweep_id, entry)
                else:
                    is_added = (row["position"], row["benchmark"]) not in cancelled
                    cancelled.add((row["position"], row["benchmark"]))
                if not is_added:
                    refused.append(entry)

            sweep.save_imported_plan(plan, cancelled)  # first, so that no record stands without its place
            for (signature, run_id), record in records.items():
                record.save(self._store.record_path(signature, run_id))
                self._runs[sweep_id, run_id.position].append((signature, run_id))
        return refused

    def _add_result(self, records: dict[tuple[str, RunId], Record], sweep_id: str, entry: Entry) -> bool:
        """Puts the entry into its run's record in `records`. False if that run has this benchmark already."""
        row = entry.row
        signature = row["signature"]
        original_run_id = RunId.parse(row["run_id"])
        assert original_run_id is not None
        run_id = original_run_id._replace(sweep_id=sweep_id)
        record = records.get((signature, run_id)) or self._stored_record(signature, run_id)
        if record is None:
            record = Record(str(run_id), signature, row["config"], environment={}, results=[])
        if any(result.benchmark == row["benchmark"] for result in record.results):
            return False
        records[signature, run_id] = replace(record, results=[*record.results, _as_result(entry, self._source)])
        return True


def _new_entries(entries: Sequence[Entry], stored: set[_ResultKey]) -> list[Entry]:
    """The entries that are not stored, once each. A benchmark that has a result somewhere is not `cancelled`."""
    keys = [_ResultKey(entry.row["position"], entry.row["benchmark"], entry.row["started_at"]) for entry in entries]
    finished = {(key.position, key.benchmark) for key in (*stored, *keys) if key.started_at}
    new: dict[_ResultKey, Entry] = {}
    for entry, key in zip(entries, keys, strict=True):
        is_superseded = not key.started_at and (key.position, key.benchmark) in finished
        if key not in stored and not is_superseded:
            new.setdefault(key, entry)
    return list(new.values())


def _as_result(entry: Entry, source: str) -> Result:
    row = entry.row
    values = {name: value for name, value in row.items() if value is not None and name not in _NOT_IN_VALUES}
    values["imported_from"] = row["imported_from"] or source
    return Result(
        benchmark=row["benchmark"],
        status=row["status"],
        started_at=row["started_at"],
        error=row["error"],
        values=values,
        warnings=row["warnings"].split("\n") if row["warnings"] else [],
        samples=entry.samples,
        telemetry=entry.telemetry,
    )
