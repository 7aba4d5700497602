"""What a job does on its compute node. submitit calls one of the `run_` functions there."""

import os
import pkgutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from bench_runner.core.atomic import CannotWrite
from bench_runner.run.command_job import CommandJob, JobRequest
from bench_runner.run.job import run_job
from bench_runner.run.preflight import libraries_of
from bench_runner.run.slurm import control
from bench_runner.run.slurm.requeueing import handle_signals, restart_count, run_to_ending
from bench_runner.run.slurm.spec import SlurmSpec
from bench_runner.run.workers.other_nodes import other_nodes, serve_first_node
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.status import is_failure
from bench_runner.store import scheduler
from bench_runner.store.rows import assigned_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Ending, Submission, SubmittedJob, submissions_of
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task

# A job is a program of its own, and its log is its terminal. So it prints through these, from the layers above.
_PROGRESS = "bench_runner.report.progress:Progress"
_COMMAND_ENTRY = "bench_runner.cli.job:run"
_RECORD_WAIT_S = 180  # for the rest of the submission, and for NFS to show it


def run_sweep_job(folder: str) -> None:
    """Measures this job's share of the sweep. `folder` is the submission's."""
    submission, job = _find_this_job(Path(folder))
    store, sweep = _store_and_sweep(submission)
    if int(os.environ.get("SLURM_NODEID", 0)):
        handle_signals(lambda *_: sys.exit(0))  # The first node speaks for the job.
        experiments = [sweep.experiments[assignment.position] for assignment in job.assignments]
        with WorkerPool(libraries_of(experiments)) as pool:
            serve_first_node(_address_file(job), pool, lambda: job.ending is not None)
        return
    ending = run_to_ending(job, lambda: _measure(store, sweep, submission, job))
    if all(other.ending for other in submission.jobs):  # The collecting job may have long to wait.
        _collect(store)
    sys.exit(ending.code)


def run_command_job(folder: str, request: str) -> None:
    """Runs a whole command, whose `JobRequest` comes as JSON. What it prints goes to the submission's files."""
    submission, job = _find_this_job(Path(folder))

    def run() -> Ending:
        with (
            submission.output.open("w", encoding="utf-8") as output,
            submission.messages.open("a", encoding="utf-8", buffering=1) as messages,
            redirect_stdout(output),
            redirect_stderr(messages),
        ):
            store, sweep = _store_and_sweep(submission)
            command_job = CommandJob(JobRequest.from_json(request), store, sweep, submission.folder)
            return Ending(pkgutil.resolve_name(_COMMAND_ENTRY)(command_job))

    sys.exit(run_to_ending(job, run).code)


def run_collector(folder: str) -> None:
    """Rebuilds the parquet files, after the sweep's jobs have ended in whatever way."""
    handle_signals(lambda *_: sys.exit(1))
    store, _ = _store_and_sweep(_wait_for(Path(folder)))
    _collect(store)


def _address_file(job: SubmittedJob) -> Path:
    """Where the job's first node tells the others how to reach it."""
    return job.folder / f"{job.id}.{restart_count()}.address.json"


def _collect(store: Store) -> None:
    from bench_runner.store.parquet.collect import refresh

    try:
        refresh(store)
    except CannotWrite as error:  # The records are whole, so the job has not failed.
        print(f"Warning: {error}", file=sys.stderr)


def _wait_for(folder: Path) -> Submission:
    """The submission, once the command that made it has recorded it."""
    give_up = time.monotonic() + _RECORD_WAIT_S
    while not Submission.is_in(folder):
        if time.monotonic() > give_up or not folder.exists():
            sys.exit("The command that submitted this job was cut off before it had recorded it. Nothing ran.")
        time.sleep(0.2)
    return Submission.load(folder)


def _find_this_job(folder: Path) -> tuple[Submission, SubmittedJob]:
    submission = _wait_for(folder)
    return submission, next(job for job in submission.jobs if job.id == scheduler.current_job_id())


def _store_and_sweep(submission: Submission) -> tuple[Store, Sweep]:
    return Store(submission.folder.parents[3]), Sweep.load(submission.folder.parents[1])


def _measure(store: Store, sweep: Sweep, submission: Submission, job: SubmittedJob) -> Ending:
    """Runs the job's remaining tasks. Its exit code says whether any of its rows failed."""
    tasks = _remaining(store, sweep, submission, job)
    if tasks:
        granted = SlurmSpec.model_validate(job.launcher).granted(tasks[0].experiment.plain["device"])
        other_count = int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) - 1
        with (
            other_nodes(_address_file(job), other_count) as others,
            pkgutil.resolve_name(_PROGRESS)(sys.stdout, store) as progress,
        ):
            is_whole = run_job(store, sweep.id, tasks, progress, granted=granted, other_nodes=others)
        if not is_whole:
            control.cancel_others(submission, job)
            return Ending(1, "fail_fast stopped the sweep.")
    strict = sweep.experiments[0].plain["strict"]
    rows = [row for assignment in job.assignments for row in assigned_rows(store, sweep, assignment)]
    return Ending(int(any(is_failure(row["status"], strict) for row in rows)))


def _remaining(store: Store, sweep: Sweep, submission: Submission, job: SubmittedJob) -> list[Task]:
    """The job's tasks, less what it finished before it was requeued, went to another job, or left its grid."""
    number = int(submission.folder.name)
    later_jobs = [other for later in submissions_of(sweep) if int(later.folder.name) > number for other in later.jobs]
    taken = {assignment.position for other in later_jobs for assignment in other.assignments}
    tasks = []
    for assignment in job.assignments:
        done = {row["benchmark"] for row in assigned_rows(store, sweep, assignment)}
        benchmarks = tuple(name for name in assignment.benchmarks if name not in done)
        if benchmarks and assignment.position not in taken and assignment.position in sweep.current:
            planned = sweep.experiments[assignment.position]
            placed = planned.with_unhashed(launcher=job.launcher, snapshot=assignment.snapshot)
            tasks.append(Task(assignment.position, placed, benchmarks))
    return tasks
