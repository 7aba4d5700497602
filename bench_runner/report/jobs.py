"""SLURM jobs, in words: those that are queued, and those that left work undone."""

from collections import Counter
from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.row import Row
from bench_runner.report.text import short_path
from bench_runner.status import Status
from bench_runner.store import scheduler
from bench_runner.store.submission import Activity, JobState

_MOST_LISTED = 5
_ENDINGS = {
    "CANCELLED": "It was cancelled.",
    "TIMEOUT": "It reached its time limit.",
    "NODE_FAIL": "Its node failed.",
    "PREEMPTED": "It was preempted.",
    "OUT_OF_MEMORY": "It ran out of host memory. Raise launcher.mem_gb.",
    "FAILED": "It was killed, or could not start.",
}


def describe_queue(states: Sequence[JobState]) -> str:
    """Such as `2 running, 6 pending (Resources)`."""
    if doubts := [state.doubt for state in states if state.doubt]:
        return f"{units.counted(len(doubts), 'job')} may still be queued. {doubts[0]}"
    counts = Counter(
        f"{(state.state or '').lower()}{f' {state.where}' if state.state == 'PENDING' else ''}" for state in states
    )
    return "Jobs: " + ", ".join(f"{count} {state}" for state, count in counts.items()) + "."


def lost_jobs(activity: Activity, rows: Sequence[Row]) -> Iterator[str]:
    """Why each job that last had a `cancelled` row did not finish it."""
    cancelled = {row["position"] for row in rows if row["status"] == Status.CANCELLED}
    last = {one.position: state for state in activity.jobs for one in state.job.assignments}
    lost = list({last[position].job.id: last[position] for position in sorted(cancelled & set(last))}.values())
    yield from explain_endings(lost[:_MOST_LISTED])
    if len(lost) > _MOST_LISTED:
        yield f"{units.counted(len(lost) - _MOST_LISTED, 'more job')} left work undone."


def explain_endings(states: Sequence[JobState]) -> Iterator[str]:
    forgotten = [state.job.id for state in states if not state.state and not state.job.ending]
    past = scheduler.past_states(forgotten) if forgotten else {}
    for state in states:
        job, word = state.job, state.state or past.get(state.job.id)
        reason = (job.ending and job.ending.reason) or _ENDINGS.get(word or "", "It ended early.")
        if job.log.exists():
            reason += f"\n  log: {short_path(job.log)}"
        elif word in ("FAILED", "COMPLETED"):
            reason += " It left no log: is output_dir on a file system that the nodes share?"
        yield f"Job {job.id}: {reason}"
