"""Tasks: what is still to run of a sweep."""

from collections.abc import Iterable
from dataclasses import dataclass

from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.groups import place_of, work_of
from bench_runner.core.row import Row
from bench_runner.status import Status, is_failure
from bench_runner.store.rows import planned_row


@dataclass(frozen=True)
class Task:
    """The benchmarks that are still to run at one position of a sweep's plan."""

    position: int
    experiment: Experiment
    benchmarks: tuple[str, ...]


def tasks_of(experiments: Iterable[Experiment], rows: Iterable[Row] = (), retry: bool = False) -> list[Task]:
    """What `rows` leave unfinished, and with `retry` what failed."""
    done = {
        (row["position"], row["benchmark"])
        for row in rows
        if row["status"] != Status.CANCELLED and not (retry and is_failure(row["status"]))
    }
    return [
        Task(position, experiment, benchmarks)
        for position, experiment in enumerate(experiments)
        if (benchmarks := tuple(name for name in experiment.benchmarks if (position, name) not in done))
    ]


def planned_rows(tasks: Iterable[Task], sweep_id: str | None) -> list[Row]:
    return [planned_row(t.experiment, name, sweep_id, t.position) for t in tasks for name in t.benchmarks]


def in_groups(tasks: Iterable[Task]) -> list[list[Task]]:
    """A group's experiments are compared with each other, so they stay on one device."""
    groups: dict[tuple[str, str], list[Task]] = {}
    for task in tasks:
        groups.setdefault((place_of(task.experiment.plain), work_of(task.experiment.plain)), []).append(task)
    return list(groups.values())
