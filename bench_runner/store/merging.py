"""Merges someone else's rows into the store, as records of sweeps that are marked as imported."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from bench_runner.config.experiment import Experiment
from bench_runner.core.columns import IDENTITY, Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_EXPERIMENTS
from bench_runner.core.row import Row
from bench_runner.status import Status
from bench_runner.store.comparisons import comparison_path, save_comparison
from bench_runner.store.json_files import DamagedFile, names_in
from bench_runner.store.record import Record, Result, RunId, now
from bench_runner.store.rows import Entry, RunIndex, index_runs
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep

_ID, _SIGNATURE = re.compile(r"[A-Za-z0-9][\w-]{0,99}", re.ASCII), re.compile("[0-9a-f]{12}")
_FORK = re.compile(r"-fork\d+$")
_NO_VALUES = {column.name for column in IDENTITY} - {"imported_from"}
_Mark = tuple[int, str, str]  # What tells a result from any other of its sweep: position, benchmark and start.


@dataclass
class Merged:
    rows: int = 0
    comparisons: int = 0
    known_rows: int = 0  # that the store had already, or has later attempts at
    sweeps: list[str] = field(default_factory=list)


def check_names(source: str, rows: Sequence[Row], comparisons: Sequence[Figures]) -> None:
    """They become paths. Raises before anything is written."""
    for number, row in enumerate(rows):
        run_id, is_cancelled = RunId.parse(row["run_id"] or ""), row["status"] == Status.CANCELLED and not row["run_id"]
        checks = {
            "signature": _SIGNATURE.fullmatch(row["signature"]),
            "sweep_id": _ID.fullmatch(row["sweep_id"] or ""),
            "position": row["position"] is not None and 0 <= row["position"] < MAX_EXPERIMENTS,
            "status": row["status"] in list(Status),
            "run_id": is_cancelled
            or (run_id and run_id[:2] == (row["sweep_id"], row["position"]) and run_id.attempt < 10**6),
            "started_at": is_cancelled or row["started_at"],
        }
        if wrong := [name for name, is_right in checks.items() if not is_right]:
            raise UsageError(
                f"{source}: the {wrong[0]} of row {number} is not one of bench-runner's. Nothing was imported."
            )
    for line in comparisons:
        if not (
            _ID.fullmatch(line["comparison_id"]) and all(_SIGNATURE.fullmatch(line[f"signature_{s}"]) for s in "ab")
        ):
            raise UsageError(f"The comparisons beside {source} have a name that is not ours. Nothing was imported.")


def merge(store: Store, entries: Sequence[Entry], comparisons: Sequence[Figures], source: str) -> Merged:
    merged, by_sweep = Merged(), defaultdict(list)
    for entry in entries:
        by_sweep[entry.row["sweep_id"]].append(entry)
    index, families = index_runs(store, {entry.row["signature"] for entry in entries}), defaultdict(list)
    for name in {*names_in(store.sweeps_dir), *(sweep_id for sweep_id, _ in index)}:
        families[_FORK.sub("", name)].append(name)
    for sweep_id, own in by_sweep.items():
        family = families[base := _FORK.sub("", sweep_id)]
        positions = {entry.row["position"] for entry in own}
        held = {mark for name in family for position in positions for mark in _marks(store, index, name, position)}
        new = list(_unknown(own, held))
        for name in (base, *(f"{base}-fork{number}" for number in range(1, len(family) + len(new) + 1))):
            if new and len(rest := _add(store, name, new, index, source)) < len(new):
                merged.rows += len(new) - len(rest)
                merged.sweeps.append(name)
                family.append(name)
                new = rest
            if name == base:  # What its owner never finished is no reason for a fork.
                new = [entry for entry in new if entry.row["run_id"]]
    merged.known_rows = len(entries) - merged.rows
    for line in comparisons:
        if not comparison_path(store, line).exists():
            save_comparison(store, line)
            merged.comparisons += 1
    return merged


def _record(store: Store, signature: str, run_id: RunId) -> Record | None:
    try:
        return Record.load(store.record_path(signature, run_id))
    except DamagedFile:
        return None


def _marks(store: Store, index: RunIndex, sweep_id: str, position: int) -> Iterator[_Mark]:
    for record in filter(None, (_record(store, *run) for run in index.get((sweep_id, position), ()))):
        yield from ((position, result.benchmark, result.started_at) for result in record.results)


def _unknown(entries: Sequence[Entry], held: set[_Mark]) -> Iterator[Entry]:
    """Once each. A benchmark that has a result somewhere is not `cancelled`."""
    marks = [(entry.row["position"], entry.row["benchmark"], entry.row["started_at"]) for entry in entries]
    finished = {mark[:2] for mark in (*held, *marks) if mark[2]}
    for entry, mark in zip(entries, marks, strict=True):
        if mark not in held and (mark[2] or mark[:2] not in finished):
            held.add(mark)
            yield entry


def _add(store: Store, name: str, entries: Sequence[Entry], index: RunIndex, source: str) -> list[Entry]:
    """Returns those whose place in that sweep is taken, as when two copies of a store were both resumed."""
    folder, first = store.sweeps_dir / name, entries[0].row
    if (folder / "sweep.json").exists():
        if (sweep := Sweep.load(folder)).imported is None:
            return list(entries)
    else:
        began = min((entry.row["started_at"] for entry in entries if entry.row["started_at"]), default=now())
        sweep = Sweep.create_imported(folder, first["sweep_name"], began, source)
    rest = []
    with sweep.claimed():
        plan, cancelled = sweep.imported_plan()
        to_save: dict[tuple[str, RunId], Record] = {}
        for entry in entries:
            row, run_id = entry.row, RunId.parse(entry.row["run_id"] or "")
            place = (row["position"], row["benchmark"])
            if (
                plan.setdefault(row["position"], Experiment(row["signature"], row["config"])).signature
                != row["signature"]
            ):
                rest.append(entry)
            elif run_id is None:
                rest += [entry] * (place in cancelled)
                cancelled.add(place)
            else:
                key = row["signature"], run_id._replace(sweep_id=name)
                record = to_save.get(key) or _record(store, *key) or Record(str(key[1]), key[0], row["config"], {}, [])
                if any(result.benchmark == row["benchmark"] for result in record.results):
                    rest.append(entry)
                else:
                    to_save[key] = replace(record, results=[*record.results, _result(entry, source)])
        sweep.save_imported_plan(plan, cancelled)  # first, so that no record stands without its place
        for (signature, run_id), record in to_save.items():
            record.save(store.record_path(signature, run_id))
            index[name, run_id.position].append((signature, run_id))
    return rest


def _result(entry: Entry, source: str) -> Result:
    row = entry.row
    values = {name: value for name, value in row.items() if value is not None and name not in _NO_VALUES}
    values["imported_from"] = row["imported_from"] or source
    warnings = row["warnings"].split("\n") if row["warnings"] else []
    return Result(
        row["benchmark"],
        row["status"],
        row["started_at"],
        row["error"],
        values,
        warnings,
        entry.samples,
        entry.telemetry,
    )
