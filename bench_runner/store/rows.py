"""Makes rows from records: the latest attempt at each benchmark of each planned experiment."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from bench_runner.config.experiment import Experiment
from bench_runner.config.helper_keys import HELPER_KEYS
from bench_runner.config.labels import benchmark_names, model_label, optimize_label, precision_label
from bench_runner.core.columns import COLUMNS, added_columns
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.status import Status
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.record import Record, Result, RunId, Samples, TelemetrySeries
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, Assignment
from bench_runner.store.sweep import Sweep

RunIndex = dict[tuple[str, int], list[tuple[str, RunId]]]  # (sweep, position) -> (signature, run), oldest first

KEYS_FOR_COLUMNS = ("swept", HELPER_KEYS)  # of a config. They only say which columns its rows get.
REMOVED_FILE_WARNINGS = {"trace": "Its trace was removed.", "artifact": "Its saved program was removed."}

_EMPTY_ROW = cast(Row, dict.fromkeys(COLUMNS))


@dataclass(frozen=True)
class Entry:
    """A row with its raw samples and its telemetry."""

    row: Row
    samples: Samples = field(default_factory=list)
    telemetry: TelemetrySeries = field(default_factory=dict)


def planned_row(experiment: Experiment, benchmark: str, sweep_id: str | None, position: int | None) -> Row:
    """A row with the columns that are known before anything runs. The others are None."""
    config = experiment.plain
    benchmark_config = config["suite"][benchmark]
    chunk_size = benchmark_config.get("chunk_size") or config["chunk_size"]
    return _EMPTY_ROW | {
        "signature": experiment.signature,
        "sweep_id": sweep_id,
        "sweep_name": config["name"],
        "position": position,
        "benchmark": benchmark,
        "config": without_shell_lines(config),
        "model": model_label(config),
        "batch_size": benchmark_config.get("batch_size") or config["batch_size"],
        "chunk_size": None if chunk_size is None else str(chunk_size),
        "precision": precision_label(config),
        "optimize": optimize_label(config),
        "cudnn_benchmark": config["cudnn_benchmark"],
        "seed": config["seed"],
        "data": config["data"]["source"],
        "slurm_constraint": config["launcher"].get("constraint"),
    }


def measured_row(record: Record, result: Result) -> Row:
    """The row of one of a record's results."""
    run_id = RunId.parse(record.run_id)
    assert run_id is not None
    row = planned_row(Experiment(record.signature, record.config), result.benchmark, run_id.sweep_id, run_id.position)
    row.update(cast(Row, {**record.environment, **result.values}))
    row["run_id"] = record.run_id
    row["started_at"] = result.started_at
    row["status"] = result.status
    row["error"] = result.error and as_utf8(result.error)
    row["warnings"] = as_utf8("\n".join(result.warnings)) or None
    if row["added_columns"] is not None:
        added_columns([row])  # which raises for a damaged declaration
    return row


def as_utf8(text: str) -> str:
    """The text with escapes for the bytes of a file name that is not UTF-8, which parquet cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def without_shell_lines(config: Tree) -> Tree:
    """The config without the launcher's shell lines, which often export a token.

    Rows are meant to be shared. A sweep's plan keeps the lines, for `resume`.
    """
    launcher = config["launcher"]
    if not (launcher.get("setup") or launcher.get("python")):
        return config
    return config | {"launcher": launcher | {"setup": [], "python": None}}


def experiment_of(row: Row) -> Experiment:
    return Experiment(row["signature"], row["config"])


def index_runs(store: Store, signatures: Iterable[str], of_sweep: str | None = None) -> RunIndex:
    """The runs of these signatures that have a record."""
    return as_index(
        (run_id, signature)
        for signature in dict.fromkeys(signatures)
        for run_id in store.run_ids(signature, of_sweep=of_sweep)
    )


def as_index(runs: Iterable[tuple[RunId, str]]) -> RunIndex:
    """The index of runs that come with their signatures, and for each position oldest first."""
    index: RunIndex = defaultdict(list)
    for run_id, signature in runs:
        index[run_id.sweep_id, run_id.position].append((signature, run_id))
    return index


def latest_entries(store: Store, attempts: list[tuple[str, RunId]]) -> dict[str, Entry]:
    """The last of these attempts' entries for each benchmark, in the suite's order.

    A damaged record is noted, and counts as never written.
    """
    entries: dict[str, Entry] = {}
    suite: list[str] = []
    for signature, run_id in attempts:
        path = f"{store.experiments_dir}/{signature}/runs/{run_id}.json"  # pathlib would take as long as reading it.
        try:
            record = Record.load(path)
            suite = benchmark_names(record.config)
            for result in record.results:
                result.warnings.extend(_removed_files(store, record, result))
            entries |= {
                result.benchmark: Entry(measured_row(record, result), result.samples, result.telemetry)
                for result in record.results
            }
        except DamagedFile as error:
            store.note_damage(error)
        except (KeyError, TypeError, AttributeError, AssertionError, ValueError):
            store.note_damage(DamagedFile(path, "is damaged: a part of it has the wrong form"))
    return {benchmark: entries[benchmark] for benchmark in suite if benchmark in entries}


def _removed_files(store: Store, record: Record, result: Result) -> Iterator[str]:
    """Yields a warning for a trace or a program that no longer lies beside its record."""
    if result.values.get("imported_from"):
        return
    for column, warning in REMOVED_FILE_WARNINGS.items():
        path = result.values.get(column)
        if path and not (store.runs_dir(record.signature) / Path(path).name).exists():
            yield warning


def sweep_entries(
    store: Store,
    sweep: Sweep,
    index: RunIndex | None = None,
    activity: Activity | None = None,
    with_former: bool = False,
) -> Iterator[Entry]:
    """A sweep's entries, in its plan's order. `with_former` adds the results of the points that have left a grid.

    An unfinished benchmark is left out while it is running or queued, and is `cancelled` after that.
    """
    activity = activity or Activity.of(sweep)
    is_running = activity.holds_every_position
    queued_positions = activity.queued_positions
    by_position = sweep.by_position if with_former else sweep.current
    if index is None:
        index = index_runs(store, (experiment.signature for experiment in by_position.values()), sweep.id)
    for position, experiment in by_position.items():
        finished = latest_entries(store, index.get((sweep.id, position), []))
        if sweep.is_grid:  # A key may have become swept since the point was measured.
            for entry in finished.values():
                entry.row["config"].update({key: experiment.plain.get(key) for key in KEYS_FOR_COLUMNS})
        is_pending = is_running or position in queued_positions
        for benchmark in experiment.benchmarks:
            if benchmark in finished:
                yield finished[benchmark]
            elif not is_pending and sweep.expects(position, benchmark):
                row = planned_row(experiment, benchmark, sweep.id, position)
                row["imported_from"] = sweep.imported
                row["status"] = Status.CANCELLED.value
                row["error"] = "It never finished."
                yield Entry(row)


def sweep_rows(store: Store, sweep: Sweep, activity: Activity | None = None) -> list[Row]:
    return [entry.row for entry in sweep_entries(store, sweep, activity=activity)]


def assigned_rows(store: Store, sweep: Sweep, assignment: Assignment) -> list[Row]:
    """What a job has measured so far of one of its assignments."""
    signature = sweep.experiments[assignment.position].signature
    attempts = [
        (signature, run_id)
        for run_id in store.run_ids(signature, of_sweep=sweep.id)
        if run_id.position == assignment.position and run_id.attempt > assignment.earlier_attempts
    ]
    return [entry.row for entry in latest_entries(store, attempts).values()]


def signature_entries(store: Store, signature: str) -> list[Entry]:
    """What was measured of one experiment in any sweep, oldest first."""
    entries: list[Entry] = []
    for attempts in index_runs(store, [signature]).values():
        entries += latest_entries(store, attempts).values()
    return sorted(entries, key=lambda entry: entry.row["started_at"])


def signature_rows(store: Store, signature: str) -> list[Row]:
    return [entry.row for entry in signature_entries(store, signature)]
