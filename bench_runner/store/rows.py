"""Rows: the latest attempt at each benchmark of each planned experiment."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from bench_runner.config.experiment import Experiment
from bench_runner.config.labels import benchmark_names, model_label, optimize_label, precision_label
from bench_runner.core.columns import COLUMNS, added_columns
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.status import Status
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.record import Record, Result, RunId
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, Assignment
from bench_runner.store.sweep import Sweep

RunIndex = dict[tuple[str, int], list[tuple[str, RunId]]]  # (sweep, position) -> (signature, run), oldest first

_EMPTY: Row = dict.fromkeys(COLUMNS)


@dataclass(frozen=True)
class Entry:
    row: Row
    samples: list[dict[str, list[float]]] = field(default_factory=list)
    telemetry: dict[str, list[list[float]]] = field(default_factory=dict)


def planned_row(experiment: Experiment, benchmark: str, sweep_id: str | None, position: int | None) -> Row:
    """The columns that are known before anything runs."""
    plain = experiment.plain
    own = plain["suite"][benchmark]
    chunk_size = own.get("chunk_size") or plain["chunk_size"]
    return _EMPTY | {
        "signature": experiment.signature,
        "sweep_id": sweep_id,
        "sweep_name": plain["name"],
        "position": position,
        "benchmark": benchmark,
        "config": without_shell_lines(plain),
        "model": model_label(plain),
        "batch_size": own.get("batch_size") or plain["batch_size"],
        "chunk_size": None if chunk_size is None else str(chunk_size),
        "precision": precision_label(plain),
        "optimize": optimize_label(plain),
        "cudnn_benchmark": plain["cudnn_benchmark"],
        "seed": plain["seed"],
        "data": plain["data"]["source"],
        "slurm_constraint": plain["launcher"].get("constraint"),
    }


def measured_row(record: Record, result: Result) -> Row:
    run_id = RunId.parse(record.run_id)
    assert run_id is not None
    row = planned_row(Experiment(record.signature, record.config), result.benchmark, *run_id[:2])
    row.update(record.environment, **result.values)
    row.update(run_id=record.run_id, started_at=result.started_at, status=result.status, error=result.error)
    if row["added_columns"] is not None:
        added_columns([row])  # which raises for a damaged declaration
    row["warnings"] = "\n".join(result.warnings) or None
    for name in ("error", "warnings"):  # They can name a file whose name is not UTF-8, which parquet cannot hold.
        row[name] = row[name] and row[name].encode(errors="backslashreplace").decode()
    return row


def without_shell_lines(plain: Tree) -> Tree:
    """Rows are shared, and such lines often export a token. A sweep's plan keeps them, for `resume`."""
    launcher = plain["launcher"]
    if not (launcher.get("setup") or launcher.get("python")):
        return plain
    return plain | {"launcher": launcher | {"setup": [], "python": None}}


def experiment_of(row: Row) -> Experiment:
    return Experiment(row["signature"], row["config"])


def index_runs(store: Store, signatures: Iterable[str], of_sweep: str | None = None) -> RunIndex:
    return as_index((run, one) for one in dict.fromkeys(signatures) for run in store.run_ids(one, of_sweep=of_sweep))


def as_index(runs: Iterable[tuple[RunId, str]]) -> RunIndex:
    """`runs` have their signatures, and each position's come oldest first."""
    index: RunIndex = defaultdict(list)
    for run_id, signature in runs:
        index[run_id.sweep_id, run_id.position].append((signature, run_id))
    return index


def latest_entries(store: Store, attempts: list[tuple[str, RunId]]) -> dict[str, Entry]:
    """By benchmark, in the suite's order. A damaged record is noted, and counts as never written."""
    entries: dict[str, Entry] = {}
    order: list[str] = []
    for signature, run_id in attempts:
        path = f"{store.experiments_dir}/{signature}/runs/{run_id}.json"  # pathlib would take as long as reading it.
        try:
            record = Record.load(path)
            order = benchmark_names(record.config)
            entries |= {r.benchmark: Entry(measured_row(record, r), r.samples, r.telemetry) for r in record.results}
        except DamagedFile as error:
            store.note_damage(error)
        except (KeyError, TypeError, AttributeError, AssertionError, ValueError):
            store.note_damage(DamagedFile(path, "is damaged: a part of it has the wrong form"))
    return {name: entries[name] for name in order if name in entries}


def sweep_entries(
    store: Store,
    sweep: Sweep,
    index: RunIndex | None = None,
    activity: Activity | None = None,
    positions: range | None = None,
) -> Iterator[Entry]:
    """In the plan's order. What is unfinished is left out while it is running or queued, and else `cancelled`."""
    activity = activity or Activity.of(sweep)
    is_held, queued = activity.holds_every_position, activity.queued_positions
    if index is None:
        index = index_runs(store, (experiment.signature for experiment in sweep.experiments), sweep.id)
    planned = sweep.by_position
    for position, experiment in ((at, planned[at]) for at in positions or planned if at in planned):
        finished = latest_entries(store, index.get((sweep.id, position), []))
        for benchmark in experiment.benchmarks:
            if benchmark in finished:
                yield finished[benchmark]
            elif not is_held and position not in queued and sweep.expects(position, benchmark):
                row = planned_row(experiment, benchmark, sweep.id, position) | {"imported_from": sweep.imported}
                yield Entry(row | {"status": Status.CANCELLED.value, "error": "It never finished."})


def sweep_rows(store: Store, sweep: Sweep, activity: Activity | None = None) -> list[Row]:
    return [entry.row for entry in sweep_entries(store, sweep, activity=activity)]


def assigned_rows(store: Store, sweep: Sweep, assignment: Assignment) -> list[Row]:
    """What a job has measured so far of one of its assignments."""
    signature, place = sweep.experiments[assignment.position].signature, (sweep.id, assignment.position)
    runs = [
        run
        for run in store.run_ids(signature, of_sweep=sweep.id)
        if run[:2] == place and run.attempt > assignment.earlier_attempts
    ]
    return [entry.row for entry in latest_entries(store, [(signature, run) for run in runs]).values()]


def signature_entries(store: Store, signature: str) -> list[Entry]:
    """What was measured of one experiment in any sweep, oldest first."""
    attempts = index_runs(store, [signature]).values()
    entries = [entry for own in attempts for entry in latest_entries(store, own).values()]
    return sorted(entries, key=lambda entry: entry.row["started_at"])


def signature_rows(store: Store, signature: str) -> list[Row]:
    return [entry.row for entry in signature_entries(store, signature)]
