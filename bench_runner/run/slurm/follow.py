"""Follows submitted jobs. Results come from the store, and the scheduler is asked ever more seldom."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.run.listener import Listener
from bench_runner.store.rows import assigned_rows
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, Assignment, JobState, SubmittedJob
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task, planned_rows

_LOOK_S = 1.0
FIRST_POLL_S, _SLOWING, LONGEST_POLL_S = 3.0, 1.5, 30.0


def until_ended(sweep: Sweep, activity: Activity, on_states: Callable[[Sequence[JobState]], None]) -> Iterator[None]:
    """Yields about once a second while any job is live, and once more after the last has ended."""
    pause_s = FIRST_POLL_S
    next_poll = time.monotonic() + pause_s
    while live := activity.live_jobs:
        yield
        time.sleep(_LOOK_S)
        if time.monotonic() >= next_poll or all(state.job.ending for state in live):
            activity, pause_s = Activity.of(sweep), min(_SLOWING * pause_s, LONGEST_POLL_S)
            next_poll = time.monotonic() + pause_s
            on_states(activity.live_jobs)
    yield


@dataclass
class _Cursor:
    """A job works in order, so only its first unfinished assignment needs looking at."""

    left: deque[Assignment]
    seen: set[str]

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
        for number, (position, benchmarks, *_) in enumerate(self.left):
            left = tuple(name for name in benchmarks if number or name not in self.seen)
            yield Task(position, sweep.experiments[position], left)


def follow(
    store: Store,
    sweep: Sweep,
    listener: Listener,
    on_states: Callable[[Sequence[JobState]], None],
    submitted: Sequence[SubmittedJob] = (),
) -> None:
    """Reports each further result, and all of those of the jobs that were just `submitted`."""
    activity = Activity.of(sweep)
    earlier = [_Cursor(deque(s.job.assignments), set()) for s in activity.live_jobs if s.job not in submitted]
    for cursor in earlier:
        deque(cursor.new_rows(store, sweep), maxlen=0)
    cursors = [*earlier, *(_Cursor(deque(job.assignments), set()) for job in submitted)]
    listener.sweep_started(sweep.id, planned_rows((task for one in cursors for task in one.tasks(sweep)), sweep.id))
    for _ in until_ended(sweep, activity, on_states):
        for cursor in cursors:
            for row in cursor.new_rows(store, sweep):
                listener.benchmark_finished(row)
