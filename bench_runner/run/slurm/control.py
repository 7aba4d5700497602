"""Cancels a sweep's jobs."""

import time
from contextlib import suppress

from bench_runner.core.errors import BenchError, UsageError
from bench_runner.store import scheduler
from bench_runner.store.submission import Activity, Submission, SubmittedJob, submissions_of
from bench_runner.store.sweep import Sweep

_END_WAIT_S = 90


def cancel(sweep: Sweep) -> bool:
    """Cancels the jobs, and waits until they are gone so that `resume` can take over. False if there were none."""
    live = Activity.of(sweep).live_jobs
    doubts = [state.doubt for state in live if state.doubt]
    if doubts:
        raise UsageError(f"Cannot cancel the jobs of sweep {sweep.id}. {doubts[0]}")
    folders = {state.job.folder for state in live}
    for submission in submissions_of(sweep):
        if submission.folder in folders:
            # Whole arrays, and the last first: a job that waits for a cancelled one would start.
            arrays = {
                int(scheduler.array_of(job_id)) for job_id, job in submission.queue().items() if not job.has_ended
            }
            scheduler.cancel(map(str, sorted(arrays, reverse=True)))
    if live:
        _wait_until_gone(sweep)
    return bool(live)


def _wait_until_gone(sweep: Sweep) -> None:
    give_up = time.monotonic() + _END_WAIT_S
    pause_s = 0.5
    while left := Activity.of(sweep).live_jobs:
        if time.monotonic() > give_up:
            raise BenchError(f"Job {left[0].job.id} was cancelled, but SLURM has not ended it yet.")
        pause_s = min(1.5 * pause_s, 10)
        time.sleep(pause_s)


def cancel_others(submission: Submission, spared: SubmittedJob) -> None:
    with suppress(scheduler.NoAnswer):
        scheduler.cancel(job.id for job in reversed(submission.jobs) if job != spared and not job.ending)
