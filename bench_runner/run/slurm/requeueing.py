"""How a job ends: it records its last word, or requeues itself at its time limit or after a preemption."""

import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from bench_runner.core import units
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.run.command_job import USAGE_EXIT_CODE
from bench_runner.store import scheduler
from bench_runner.store.submission import Ending, SubmittedJob

_SENT_TO_ENDING_JOBS = (signal.SIGCONT, signal.SIGTERM)
_NO_SCONTROL = "scontrol is not on the PATH of the job. Add its folder in launcher.setup, or to the container."


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def restart_count() -> int:
    """How often this job has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def handle_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    """Replaces submitit's handlers, which ignore SIGTERM and blame the time limit on the running code."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    # USR2 in any case, since a variable that `launcher.setup` sets comes too late for sbatch.
    for number in (signal.SIGTERM, signal.SIGUSR2, scheduler.warning_signal()):
        signal.signal(number, handler)


def _interrupt(number: int, _: FrameType | None) -> NoReturn:
    handle_signals(lambda *_: None)
    raise _Signalled(number)


def run_to_ending(job: SubmittedJob, work: Callable[[], Ending]) -> Ending:
    """Runs the work and saves how it ended. If the job is to start again, the process exits here instead."""
    most_restarts = job.launcher["max_num_timeout"]
    may_requeue = restart_count() < most_restarts
    if may_requeue and not shutil.which("scontrol"):
        print(f"This job cannot be requeued at its time limit: {_NO_SCONTROL}", flush=True)
    try:
        handle_signals(_interrupt)
        ending = _out_of_requeues(job, "was interrupted") if restart_count() > most_restarts else work()
        handle_signals(lambda *_: None)
    except _Signalled as signalled:
        ending = _after_signal(job, signalled.number, may_requeue)
    except UsageError as error:
        ending = Ending(USAGE_EXIT_CODE, str(error))
    except BenchError as error:
        ending = Ending(1, str(error))
    except Exception as error:
        traceback.print_exc()
        ending = Ending(1, f"{type(error).__name__}: {error}")
    print(ending.reason or "Done.", flush=True)
    job.end(ending)
    return ending


def _out_of_requeues(job: SubmittedJob, what_happened: str) -> Ending:
    most = job.launcher["max_num_timeout"]
    return Ending(1, f"It {what_happened}, and launcher.max_num_timeout={most} allows no further requeue.")


def _after_signal(job: SubmittedJob, number: int, may_requeue: bool) -> Ending:
    """Requeues the job or lets it stop, and exits. Returns only if it should have been requeued and cannot be.

    SIGTERM looks the same after scancel, a preemption and a requeue, so the scheduler is asked.
    """
    details: dict[str, str] = {}
    with suppress(scheduler.NoAnswer):
        details = scheduler.details(job.id)
    is_preempted = _is_preempted(details)
    if is_preempted:
        what_happened = "was preempted"
    elif _is_at_time_limit(number, details):
        what_happened = "reached its time limit"
        limit_min = scheduler.minutes(details.get("TimeLimit", ""))
        if limit_min:
            what_happened += f" of {units.counted(limit_min, 'minute')}"
    else:
        print(f"Stopped by {signal.Signals(number).name}.", flush=True)
        sys.exit(128 + number)  # with no last word, since SLURM itself may be requeueing it
    if not may_requeue:
        return _out_of_requeues(job, what_happened)
    print(f"The job {what_happened}. What is finished is saved.", flush=True)
    try:
        scheduler.requeue(job.id)
    except scheduler.NoAnswer as error:
        cause = str(error) if shutil.which("scontrol") else _NO_SCONTROL
        if not is_preempted:
            return Ending(1, f"It {what_happened}, and could not be requeued: {cause}")
        print(f"It could not requeue itself, though SLURM may do so: {cause}", flush=True)
    else:
        print("It is requeued.", flush=True)
    sys.exit(128 + number)


def _is_preempted(details: dict[str, str]) -> bool:
    """Whether the job was preempted in this start, and not in an earlier one."""
    preempted_at = details.get("PreemptTime", "None")
    return preempted_at != "None" and preempted_at >= details.get("StartTime", "")


def _is_at_time_limit(number: int, details: dict[str, str]) -> bool:
    """Whether the signal is the warning before the time limit, or the limit itself."""
    if number not in _SENT_TO_ENDING_JOBS or details.get("Reason") == "TimeLimit":
        return True
    # A site may warn with SIGTERM. A job that is being ended is no longer RUNNING.
    return number == scheduler.warning_signal() and details.get("JobState") == "RUNNING"
