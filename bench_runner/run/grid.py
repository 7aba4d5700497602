"""Runs a named grid: the first time as any sweep, and after that only the points that have no result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from bench_runner.config.experiment import Experiment, Plan
from bench_runner.core.atomic import refusing_unwritable
from bench_runner.run import sweep as sweeps
from bench_runner.run.launcher import launcher_for
from bench_runner.run.listener import Listener
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.sweep import Outcome
from bench_runner.store.grid import Revision, find_grid, revise
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep


@dataclass(frozen=True)
class GridChange:
    """How a grid's points differ from what it has measured or queued."""

    new: list[Experiment]  # to be measured
    left: list[Experiment]
    edited_files: list[str]

    @classmethod
    def of(cls, revision: Revision) -> "GridChange":
        return cls([task.experiment for task in revision.tasks], revision.left, revision.edited_files)

    def signatures(self) -> dict[str, list[str]]:
        return {"new": [point.signature for point in self.new], "left": [point.signature for point in self.left]}


def preview_grid(store: Store, name: str, plan: Plan) -> GridChange:
    """What running the plan would change. The grid stays as it is."""
    grid = find_grid(store, name)
    if grid is None:
        return GridChange(plan.experiments, [], [])
    return GridChange.of(revise(store, grid, plan.experiments, Activity.of(grid)))


def run_grid(
    store: Store, name: str, plan: Plan, command: str, listener: Listener, announce: Callable[[GridChange], None]
) -> tuple[Outcome, GridChange]:
    """Makes the plan the grid's current points, and runs or submits the new ones. `announce` is called before that."""
    grid = find_grid(store, name)
    if grid is None:
        change = GridChange(plan.experiments, [], [])
        announce(change)
        return sweeps.start(store, plan, command, listener, is_grid=True), change

    with grid.claimed():
        revision = revise(store, grid, plan.experiments, sweeps.certain_activity(grid))
        change = GridChange.of(revision)
        announce(change)
        if not revision.tasks:
            return Outcome(_save(store, grid, revision, command)), change
        check_and_fetch(store, change.new)
        launcher = launcher_for(plan.config.launcher, store, listener)
        with launcher.prepared(revision.tasks) as tasks:
            grid = _save(store, grid, replace(revision, tasks=list(tasks)), command)
            return sweeps.run_claimed(launcher, grid, tasks, revision.kept_rows), change


def _save(store: Store, grid: Sweep, revision: Revision, command: str) -> Sweep:
    experiments = list(revision.experiments)
    for task in revision.tasks:  # The launcher may have given it a snapshot.
        experiments[task.position] = task.experiment
    with refusing_unwritable():
        store.save_experiments(task.experiment for task in revision.tasks)
        return grid.revised(experiments, revision.current, command)
