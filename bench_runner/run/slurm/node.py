"""What a job does on its compute node. Queued jobs have pickled the `run_` functions, so their names must stay."""

import os
import pkgutil
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from bench_runner.core import units
from bench_runner.core.atomic import CannotWrite
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.run.command_job import CommandJob, JobRequest
from bench_runner.run.job import run_job
from bench_runner.run.preflight import libraries_of
from bench_runner.run.slurm import control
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

_PROGRESS = "bench_runner.report.progress:Progress"  # A job is a program of its own, and its log is its terminal.
_COMMAND_ENTRY = "bench_runner.cli.job:run"
_RECORD_WAIT_S = 180  # for the rest of the submission, and for NFS to show it
_SENT_TO_ENDING_JOBS = (signal.SIGCONT, signal.SIGTERM)
_NO_SCONTROL = "scontrol is not on the PATH of the job. Add its folder in launcher.setup, or to the container."


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _: FrameType | None) -> NoReturn:
    _handle_signals(lambda *_: None)
    raise _Signalled(number)


def _handle_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    """In place of submitit's handlers, which ignore SIGTERM and blame the time limit on the running code."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    # USR2 in any case, since a variable that `launcher.setup` sets comes too late for sbatch.
    for number in (signal.SIGTERM, signal.SIGUSR2, scheduler.warning_signal()):
        signal.signal(number, handler)


def run_sweep_job(folder: str) -> None:
    submission, job = _find_own(Path(folder))
    store, sweep = _store_and_sweep(submission)
    if int(os.environ.get("SLURM_NODEID", 0)):
        _handle_signals(lambda *_: sys.exit(0))  # The first node speaks for the job.
        with WorkerPool(libraries_of(sweep.experiments[one.position] for one in job.assignments)) as pool:
            serve_first_node(_address_file(job), pool, lambda: job.ending is not None)
        return
    ending = _guarded(job, lambda: _measure(store, sweep, submission, job))
    if all(other.ending for other in submission.jobs):  # The collecting job may have long to wait.
        _collect(store)
    sys.exit(ending.code)


def run_command_job(folder: str, request: str | Callable[[], int]) -> None:
    submission, job = _find_own(Path(folder))

    def run() -> Ending:
        with (
            submission.output.open("w", encoding="utf-8") as output,
            submission.messages.open("a", encoding="utf-8", buffering=1) as messages,
            redirect_stdout(output),
            redirect_stderr(messages),
        ):
            if callable(request):
                return Ending(request())
            store, sweep = _store_and_sweep(submission)
            command_job = CommandJob(JobRequest.from_json(request), store, sweep, submission.folder)
            return Ending(pkgutil.resolve_name(_COMMAND_ENTRY)(command_job))

    sys.exit(_guarded(job, run).code)


def run_collector(folder: str) -> None:
    _handle_signals(lambda *_: sys.exit(1))
    _collect(_store_and_sweep(_wait_for(Path(folder)))[0])


def _address_file(job: SubmittedJob) -> Path:
    return job.folder / f"{job.id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}.address.json"


def _collect(store: Store) -> None:
    from bench_runner.store.parquet.collect import refresh

    try:
        refresh(store)
    except CannotWrite as error:  # The records are whole, so the job has not failed.
        print(f"Warning: {error}", file=sys.stderr)


def _wait_for(folder: Path) -> Submission:
    give_up = time.monotonic() + _RECORD_WAIT_S
    while not Submission.is_in(folder):
        if time.monotonic() > give_up or not folder.exists():
            sys.exit("The command that submitted this job was cut off before it had recorded it. Nothing ran.")
        time.sleep(0.2)
    return Submission.load(folder)


def _find_own(folder: Path) -> tuple[Submission, SubmittedJob]:
    submission = _wait_for(folder)
    return submission, next(job for job in submission.jobs if job.id == scheduler.own_job_id())


def _store_and_sweep(submission: Submission) -> tuple[Store, Sweep]:
    return Store(submission.folder.parents[3]), Sweep.load(submission.folder.parents[1])


def _guarded(job: SubmittedJob, work: Callable[[], Ending]) -> Ending:
    """Runs the work and saves how it ended. If the job is to start again, it exits here instead."""
    restarts, most = int(os.environ.get("SLURM_RESTART_COUNT", 0)), job.launcher["max_num_timeout"]
    if restarts < most and not shutil.which("scontrol"):
        print(f"This job cannot be requeued at its time limit: {_NO_SCONTROL}", flush=True)
    try:
        _handle_signals(_interrupt)
        ending = work() if restarts <= most else Ending(1, _out_of_requeues("was interrupted", most))
        _handle_signals(lambda *_: None)
    except _Signalled as signalled:
        ending = _after_signal(job, signalled.number, restarts < most)
    except BenchError as error:
        ending = Ending(2 if isinstance(error, UsageError) else 1, str(error))
    except Exception as error:
        traceback.print_exc()
        ending = Ending(1, f"{type(error).__name__}: {error}")
    print(ending.reason or "Done.", flush=True)
    job.end(ending)
    return ending


def _out_of_requeues(what: str, most: int) -> str:
    return f"It {what}, and launcher.max_num_timeout={most} allows no further requeue."


def _after_signal(job: SubmittedJob, number: int, may_requeue: bool) -> Ending:
    """SIGTERM looks the same after scancel, a preemption and a requeue, so the scheduler is asked."""
    details: dict[str, str] = {}
    with suppress(scheduler.NoAnswer):
        details = scheduler.details(job.id)
    limit_min = scheduler.minutes(details.get("TimeLimit", ""))
    preempted_at = details.get("PreemptTime", "None")
    is_preempted = preempted_at != "None" and preempted_at >= details.get("StartTime", "")  # not in an earlier start
    is_warned = number not in _SENT_TO_ENDING_JOBS or (
        number == scheduler.warning_signal() and details.get("JobState") == "RUNNING"
    )
    if is_preempted:
        what = "was preempted"
    elif is_warned or details.get("Reason") == "TimeLimit":
        what = "reached its time limit" + (f" of {units.counted(limit_min, 'minute')}" if limit_min else "")
    else:
        print(f"Stopped by {signal.Signals(number).name}.", flush=True)
        sys.exit(128 + number)  # with no last word, since SLURM itself may be requeueing it
    if not may_requeue:
        return Ending(1, _out_of_requeues(what, job.launcher["max_num_timeout"]))
    print(f"The job {what}. What is finished is saved.", flush=True)
    try:
        scheduler.requeue(job.id)
    except scheduler.NoAnswer as error:
        cause = str(error) if shutil.which("scontrol") else _NO_SCONTROL
        if not is_preempted:
            return Ending(1, f"It {what}, and could not be requeued: {cause}")
        print(f"It could not requeue itself, though SLURM may do so: {cause}", flush=True)
    else:
        print("It is requeued.", flush=True)
    sys.exit(128 + number)


def _measure(store: Store, sweep: Sweep, submission: Submission, job: SubmittedJob) -> Ending:
    tasks = _remaining(store, sweep, submission, job)
    if tasks:
        granted = SlurmSpec.model_validate(job.launcher).granted(tasks[0].experiment.plain["device"])
        with (
            other_nodes(_address_file(job), int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) - 1) as others,
            pkgutil.resolve_name(_PROGRESS)(sys.stdout, store) as progress,
        ):
            is_whole = run_job(store, sweep.id, tasks, progress, granted, others)
        if not is_whole:
            control.cancel_others(submission, job)
            return Ending(1, "fail_fast stopped the sweep.")
    strict = sweep.experiments[0].plain["strict"]
    rows = [row for assignment in job.assignments for row in assigned_rows(store, sweep, assignment)]
    return Ending(int(any(is_failure(row["status"], strict) for row in rows)))


def _remaining(store: Store, sweep: Sweep, submission: Submission, job: SubmittedJob) -> list[Task]:
    """Less what this job finished before it was requeued, and what `resume` has since given to another."""
    later = [one for one in submissions_of(sweep) if int(one.folder.name) > int(submission.folder.name)]
    taken = {assignment.position for one in later for other in one.jobs for assignment in other.assignments}
    tasks = []
    for assignment in job.assignments:
        done = {row["benchmark"] for row in assigned_rows(store, sweep, assignment)}
        benchmarks = tuple(name for name in assignment.benchmarks if name not in done)
        if benchmarks and assignment.position not in taken:
            planned = sweep.experiments[assignment.position]
            placed = planned.with_unhashed(launcher=job.launcher, snapshot=assignment.snapshot)
            tasks.append(Task(assignment.position, placed, benchmarks))
    return tasks
