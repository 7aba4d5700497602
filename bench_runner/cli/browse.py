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
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, submissions_of
from bench_runner.store.sweep import Sweep

_MOST_FAILURES = 5


def describe_progress(sweep: Sweep, rows: Sequence[Row], activity: Activity) -> str:
    """`rows` need only their status. Once nobody works on a sweep, it has one for all that was planned."""
    total = sum(len(one.benchmarks) for one in sweep.experiments) if activity.is_live else len(rows)
    done = sum(row["status"] != Status.CANCELLED for row in rows)
    if activity.is_live:
        waits = not activity.is_claimed and all(job.state == "PENDING" for job in activity.live_jobs)
        state = "queued" if waits else "running"
    else:
        is_cut_off = any(not job.job.ending and not job.job.assignments for job in activity.jobs)
        state = "finished" if done == total and not is_cut_off else "stopped"
    return f"{state}, {done:,}/{total:,} done"


def status(arguments: Namespace) -> int:
    store, console = Store(arguments.output_dir), make_console(sys.stdout)
    sweep = store.find_sweep(arguments.reference)
    if arguments.follow:
        from bench_runner.cli.sweep import follow  # Hydra takes a while to import

        return follow(store, sweep)
    activity = Activity.of(sweep)
    rows = sweep_rows(store, sweep, activity)
    say(console, f"Sweep {sweep.id}{f' ({sweep.name})' if sweep.name else ''} of {sweep.owner}", "bold")
    say(console, sweep.command, "dim")
    say(console, f"{describe_progress(sweep, rows, activity)}: {describe_counts(rows)}")
    failed = [row for row in rows if is_failure(row["status"]) and row["run_id"]]
    for row in failed[:_MOST_FAILURES]:
        say(console, f"{row['signature']} {row['benchmark']}: {failure_note(row, store)}")
    if len(failed) > _MOST_FAILURES:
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
    from bench_runner.store.parquet.index import statuses_by_sweep

    store, lines = Store(arguments.output_dir), []
    for sweep, activity, rows in statuses_by_sweep(store):
        line = {"sweep": sweep.id, "name": sweep.name or "", "owner": sweep.owner}
        lines.append(line | {"progress": describe_progress(sweep, rows, activity), "rows": describe_counts(rows)})
    if lines:
        fields = [Field(name, itemgetter(name), is_number=False) for name in lines[0]]
        print_table(make_console(sys.stdout), fields, lines)
    else:
        say(make_console(sys.stderr), f"{store.root} holds no sweeps.")
    warn_of_damage(store)
    return 0


def logs(arguments: Namespace) -> int:
    store = Store(arguments.output_dir)
    if arguments.reference is None:
        raise UsageError("Name a signature. `bench-runner show` lists those of your latest sweep.")
    run_id = RunId.parse(arguments.reference)
    found = store.find(run_id.sweep_id if run_id else arguments.reference)
    if isinstance(found, Sweep):
        signatures = dict.fromkeys(experiment.signature for experiment in found.experiments)
        runs = [(s, run) for s in signatures for run in store.run_ids(s, ".log", found.id)]
        paths = [store.log_path(s, run) for s, run in runs if run_id in (None, run)]
        for submission in [] if run_id else submissions_of(found):
            paths += filter(
                Path.exists, [*(job.log for job in submission.jobs), submission.messages, submission.output]
            )
    else:
        paths = [store.log_path(found, run) for run in store.run_ids(found, ".log")]
        paths = sorted(paths, key=lambda path: path.stat().st_mtime_ns)[-1:]
    if not paths:
        raise BenchError(f"{arguments.reference} has not run yet, so it has no log.")
    for path in paths:
        print(printable(f"==> {short_path(path)} <=="))
        with path.open(encoding="utf-8", errors="backslashreplace") as file:
            sys.stdout.writelines(map(printable, file))
    return 0


def collect(arguments: Namespace) -> int:
    from bench_runner.store.parquet.collect import collect as collect_store

    store = Store(arguments.output_dir)
    store.check_exists()
    count = collect_store(store)
    print(printable(f"{units.counted(count, 'row')} in {short_path(store.results_path)}, with its samples beside it"))
    warn_of_damage(store)
    return 0
