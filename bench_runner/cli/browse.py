"""The commands that look into the store: its sweeps, their progress and their logs."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

from bench_runner.cli.upkeep import warn_of_damage
from bench_runner.core import units
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.core.row import Row
from bench_runner.report.console import Field, failure_note, make_console, print_table, say
from bench_runner.report.jobs import describe_queue, lost_jobs
from bench_runner.report.text import describe_counts, printable, short_path, store_option
from bench_runner.status import Status, is_failure
from bench_runner.store.record import RunId
from bench_runner.store.rows import signature_rows, sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, submissions_of
from bench_runner.store.sweep import Sweep

_MAX_FAILURES = 5


def describe_progress(sweep: Sweep, rows: Sequence[Row], activity: Activity) -> str:
    """A sweep's state and count, such as `running, 3/8 done`. The rows need no column but `status`."""
    done = sum(row["status"] != Status.CANCELLED for row in rows)
    if activity.is_live:
        total = sum(len(experiment.benchmarks) for experiment in sweep.current.values())
        is_queued = not activity.is_claimed and all(job.state == "PENDING" for job in activity.live_jobs)
        state = "queued" if is_queued else "running"
    else:
        total = len(rows)  # Once nobody works on a sweep, it has a row for all that was planned.
        # A job without assignments runs a whole command, such as `tune`, which plans as it goes.
        command_was_killed = any(not state.job.ending and not state.job.assignments for state in activity.jobs)
        state = "finished" if done == total and not command_was_killed else "stopped"
    return f"{state}, {done:,}/{total:,} done"


def status(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    sweep = store.find_sweep(arguments.reference)
    if arguments.follow:
        from bench_runner.cli.sweep import follow  # Hydra takes a while to import

        return follow(store, sweep)
    activity = Activity.of(sweep)
    rows = sweep_rows(store, sweep, activity)
    console = make_console(sys.stdout)
    name = f" ({sweep.name})" if sweep.name else ""
    say(console, f"Sweep {sweep.id}{name} of {sweep.owner}", "bold")
    say(console, sweep.command, "dim")
    say(console, f"{describe_progress(sweep, rows, activity)}: {describe_counts(rows)}")

    failed = [row for row in rows if is_failure(row["status"]) and row["run_id"]]
    for row in failed[:_MAX_FAILURES]:
        say(console, f"{row['signature']} {row['benchmark']}: {failure_note(row, store)}")
    if len(failed) > _MAX_FAILURES:
        say(console, f"For the other failures: bench-runner show {sweep.id}{store_option(store)}")

    if activity.live_jobs:
        say(console, describe_queue(activity.live_jobs))
    elif claim := sweep.live_claim():
        say(console, f"It runs as process {claim.pid} on {claim.host}.")
    for line in lost_jobs(activity, rows):
        say(console, line)

    if any(state.job.ending and not state.job.assignments for state in activity.jobs):
        say(console, f"For what it printed: bench-runner status --follow {sweep.id}{store_option(store)}")
    elif not sweep.imported and any(row["status"] == Status.CANCELLED for row in rows):
        say(console, f"To run the rest: bench-runner resume {sweep.id}{store_option(store)}")
    warn_of_damage(store)
    return 0


def list_sweeps(arguments: Namespace) -> int:
    from bench_runner.store.parquet.index import statuses_by_sweep  # pyarrow takes a while to import

    store = Store(arguments.output_dir)
    lines = [
        {
            "sweep": sweep.id,
            "name": sweep.name or "",
            "owner": sweep.owner,
            "progress": describe_progress(sweep, rows, activity),
            "rows": describe_counts(rows),
        }
        for sweep, activity, rows in statuses_by_sweep(store)
    ]
    if lines:
        fields = [Field[dict[str, str]](name, itemgetter(name), is_number=False) for name in lines[0]]
        print_table(make_console(sys.stdout), fields, lines)
    else:
        say(make_console(sys.stderr), f"{store.root} holds no sweeps.")
    warn_of_damage(store)
    return 0


def logs(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    if arguments.reference is None:
        raise UsageError("Name a signature. `bench-runner show` lists those of your latest sweep.")
    paths = _log_paths(store, arguments.reference)
    if not paths and _has_run(store, arguments.reference):
        raise BenchError(f"The logs of {arguments.reference} were removed. Its results are still there.")
    if not paths:
        raise BenchError(f"{arguments.reference} has not run yet, so it has no log.")
    for path in paths:
        print(printable(f"==> {short_path(path)} <=="))
        with path.open(encoding="utf-8", errors="backslashreplace") as file:
            sys.stdout.writelines(map(printable, file))
    return 0


def _has_run(store: Store, reference: str) -> bool:
    """Whether the run, signature or sweep has a result that was measured in this store."""
    wanted_run = RunId.parse(reference)
    target = store.find(wanted_run.sweep_id if wanted_run else reference)
    rows = sweep_rows(store, target) if isinstance(target, Sweep) else signature_rows(store, target)
    run_ids = {row["run_id"] for row in rows if row["run_id"] and not row["imported_from"]}
    return reference in run_ids if wanted_run else bool(run_ids)


def _log_paths(store: Store, reference: str) -> list[Path]:
    """The log of a run, that of a signature's latest run, or those of a sweep's runs and jobs."""
    wanted_run = RunId.parse(reference)
    target = store.find(wanted_run.sweep_id if wanted_run else reference)
    if not isinstance(target, Sweep):
        paths = [store.log_path(target, run_id) for run_id in store.run_ids(target, suffix=".log")]
        return sorted(paths, key=lambda path: path.stat().st_mtime_ns)[-1:]

    paths = []
    for signature in dict.fromkeys(experiment.signature for experiment in target.experiments):
        for run_id in store.run_ids(signature, suffix=".log", of_sweep=target.id):
            if wanted_run is None or run_id == wanted_run:
                paths.append(store.log_path(signature, run_id))
    if wanted_run is None:
        for submission in submissions_of(target):
            job_logs = [job.log for job in submission.jobs]
            paths += [path for path in (*job_logs, submission.messages, submission.output) if path.exists()]
    return paths


def collect(arguments: Namespace) -> int:
    from bench_runner.store.parquet.collect import collect as collect_store

    store = Store(arguments.output_dir)
    store.check_exists()
    count = collect_store(store)
    print(printable(f"{units.counted(count, 'row')} in {short_path(store.results_path)}, with its samples beside it"))
    warn_of_damage(store)
    return 0
