"""Tasks: what is still to run of a sweep."""

from collections.abc import Iterable, Mapping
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


def tasks_of(experiments: Iterable[Experiment]) -> list[Task]:
    """The tasks of a new sweep."""
    return tasks_at(dict(enumerate(experiments)), rows=())


def tasks_at(by_position: Mapping[int, Experiment], rows: Iterable[Row], retry: bool = False) -> list[Task]:
    """The tasks that `rows` leave unfinished. With `retry`, a failed benchmark counts as unfinished."""
    done = set()
    for row in rows:
        must_run_again = row["status"] == Status.CANCELLED or (retry and is_failure(row["status"]))
        if not must_run_again:
            done.add((row["position"], row["benchmark"]))
    tasks = []
    for position, experiment in by_position.items():
        benchmarks = tuple(name for name in experiment.benchmarks if (position, name) not in done)
        if benchmarks:
            tasks.append(Task(position, experiment, benchmarks))
    return tasks


def planned_rows(tasks: Iterable[Task], sweep_id: str | None) -> list[Row]:
    """A row for each benchmark of each task, with the columns that are known before it runs."""
    return [
        planned_row(task.experiment, benchmark, sweep_id, task.position)
        for task in tasks
        for benchmark in task.benchmarks
    ]


def in_groups(tasks: Iterable[Task]) -> list[list[Task]]:
    """The tasks in groups whose experiments are compared with each other, and so must stay on one device."""
    groups: dict[tuple[str, str], list[Task]] = {}
    for task in tasks:
        config = task.experiment.plain
        groups.setdefault((place_of(config), work_of(config)), []).append(task)
    return list(groups.values())
