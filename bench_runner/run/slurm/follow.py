"""Follows submitted jobs. Results come from the store, and the scheduler is asked ever more seldom."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from bench_runner.core.row import Row
from bench_runner.run.listener import Listener
from bench_runner.store.rows import assigned_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, Assignment, JobState, SubmittedJob
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task, planned_rows

LOOK_S = 1.0
FIRST_POLL_S = 3.0
LONGEST_POLL_S = 30.0
_SLOWING = 1.5


def until_ended(sweep: Sweep, activity: Activity, on_states: Callable[[Sequence[JobState]], None]) -> Iterator[None]:
    """Yields about once a second while any job is live, and once more after the last has ended."""
    pause_s = FIRST_POLL_S
    next_poll = time.monotonic() + pause_s
    while activity.live_jobs:
        yield
        time.sleep(LOOK_S)
        if time.monotonic() >= next_poll or all(state.job.ending for state in activity.live_jobs):
            activity = Activity.of(sweep)
            pause_s = min(_SLOWING * pause_s, LONGEST_POLL_S)
            next_poll = time.monotonic() + pause_s
            on_states(activity.live_jobs)
    yield


@dataclass
class _Cursor:
    """How far one job's rows have been reported.

    A job works in order, so only its first unfinished assignment needs looking at.
    """

    left: deque[Assignment]
    seen: set[str] = field(default_factory=set)  # the reported benchmarks of the first assignment that is left

    def new_rows(self, store: Store, sweep: Sweep) -> Iterator[Row]:
        while self.left:
            for row in assigned_rows(store, sweep, self.left[0]):
                if row["benchmark"] not in self.seen:
                    self.seen.add(row["benchmark"])
                    yield row
            if not self.seen >= set(self.left[0].benchmarks):
                return
            self.left.popleft()
            self.seen.clear()

    def tasks(self, sweep: Sweep) -> Iterator[Task]:
        """The work that is not reported yet."""
        seen = self.seen
        for assignment in self.left:
            benchmarks = tuple(name for name in assignment.benchmarks if name not in seen)
            yield Task(assignment.position, sweep.experiments[assignment.position], benchmarks)
            seen = set()


def follow(
    store: Store,
    sweep: Sweep,
    listener: Listener,
    on_states: Callable[[Sequence[JobState]], None],
    submitted: Sequence[SubmittedJob] = (),
) -> None:
    """Reports each further result, and all of those of the jobs that were just `submitted`."""
    activity = Activity.of(sweep)
    earlier_jobs = [state.job for state in activity.live_jobs if state.job not in submitted]
    # A job passes over the points that have left its grid.
    cursors = [
        _Cursor(deque(work for work in job.assignments if work.position in sweep.current)) for job in earlier_jobs
    ]
    for cursor in cursors:
        list(cursor.new_rows(store, sweep))  # Skips what these jobs had done before.
    cursors += [_Cursor(deque(job.assignments)) for job in submitted]
    tasks = [task for cursor in cursors for task in cursor.tasks(sweep)]
    listener.sweep_started(sweep.id, planned_rows(tasks, sweep.id))
    for _ in until_ended(sweep, activity, on_states):
        for cursor in cursors:
            for row in cursor.new_rows(store, sweep):
                listener.benchmark_finished(row)
