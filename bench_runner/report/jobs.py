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
    """The jobs' states in a sentence, such as `Jobs: 2 running, 6 pending (Resources).`"""
    doubts = [state.doubt for state in states if state.doubt]
    if doubts:
        return f"{units.counted(len(doubts), 'job')} may still be queued. {doubts[0]}"
    counts = Counter(map(_state_text, states))
    return "Jobs: " + ", ".join(f"{count} {text}" for text, count in counts.items()) + "."


def _state_text(state: JobState) -> str:
    if state.state == "PENDING":
        return f"pending {state.where}"
    return (state.state or "").lower()


def lost_jobs(activity: Activity, rows: Sequence[Row]) -> Iterator[str]:
    """Why each job that last had a `cancelled` row did not finish it."""
    cancelled = {row["position"] for row in rows if row["status"] == Status.CANCELLED}
    last_holder = {assignment.position: state for state in activity.jobs for assignment in state.job.assignments}
    holders = [last_holder[position] for position in sorted(cancelled & set(last_holder))]
    lost = list({state.job.id: state for state in holders}.values())
    yield from explain_endings(lost[:_MOST_LISTED])
    if len(lost) > _MOST_LISTED:
        yield f"{units.counted(len(lost) - _MOST_LISTED, 'more job')} left work undone."


def explain_endings(states: Sequence[JobState]) -> Iterator[str]:
    """How each of these jobs ended, and where its log is."""
    forgotten = [state.job.id for state in states if not state.state and not state.job.ending]
    past = scheduler.past_states(forgotten) if forgotten else {}
    for state in states:
        job = state.job
        slurm_state = state.state or past.get(job.id)
        reason = (job.ending and job.ending.reason) or _ENDINGS.get(slurm_state or "", "It ended early.")
        if job.log.exists():
            reason += f"\n  log: {short_path(job.log)}"
        elif slurm_state in ("FAILED", "COMPLETED"):
            reason += " It has no log. Was that pruned, or is output_dir on a file system that the nodes do not share?"
        yield f"Job {job.id}: {reason}"
