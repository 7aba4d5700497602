"""A named grid: one sweep that a program plans again and again, and whose plan only grows.

A point keeps its position, and so its results, for as long as its settings and its code stay the same.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.config.experiment import Experiment
from bench_runner.config.keys import builtin_keys
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.row import Row
from bench_runner.status import is_failure
from bench_runner.store.differences import PLACEMENT_KEYS
from bench_runner.store.edited_code import EditedCode
from bench_runner.store.rows import KEYS_FOR_COLUMNS, sweep_entries
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep, current_user
from bench_runner.store.task import Task, tasks_at

_NO_BEARING_ON_RESULTS = (*builtin_keys().having(Role.SHARED), *KEYS_FOR_COLUMNS, "snapshot", "timeout_s", "launcher")


@dataclass(frozen=True)
class Revision:
    """What today's points make of a grid."""

    experiments: list[Experiment]  # the whole plan, by position
    current: list[int]  # the position of each of today's points, in their order
    tasks: list[Task]  # what has no result and is not queued
    kept_rows: list[Row]  # the results of today's points so far
    left: list[Experiment]  # the points of the last revision that today's lacks
    edited_files: list[str]  # of the model's code, for which points are measured again


def find_grid(store: Store, name: str) -> Sweep | None:
    """This user's grid of that name."""
    grids = [sweep for sweep in store.sweeps() if sweep.is_grid and (sweep.name, sweep.owner) == (name, current_user())]
    return max(grids, key=lambda sweep: sweep.planned_at, default=None)


def revise(store: Store, grid: Sweep, points: Sequence[Experiment], activity: Activity) -> Revision:
    """Gives each point the position that has its results, or else a new one. Nothing is saved."""
    rows_at: dict[int, list[Row]] = defaultdict(list)
    for entry in sweep_entries(store, grid, activity=activity, with_former=True):
        if not is_failure(entry.row["status"]):
            rows_at[entry.row["position"]].append(entry.row)
    positions_of: dict[str, list[int]] = defaultdict(list)
    for position, experiment in grid.by_position.items():
        positions_of[_identity(experiment)].append(position)
    with_a_job = activity.queued_positions
    queued = with_a_job & grid.current.keys()
    code = EditedCode(store)

    def is_up_to_date(position: int) -> bool:
        if position in queued:
            plain = grid.experiments[position].plain
            return not code.was_edited(plain, plain["snapshot"])
        is_complete = len(rows_at[position]) == len(grid.experiments[position].benchmarks)
        if position in with_a_job and not is_complete:  # It had left the grid, so its job may have passed it over.
            return False
        return not any(
            code.was_edited(row["config"], row["snapshot"], row["source_files"]) for row in rows_at[position]
        )

    by_identity = {_identity(point): point for point in points}
    experiments = list(grid.experiments)
    current = []
    for identity, point in by_identity.items():
        position = next(filter(is_up_to_date, reversed(positions_of[identity])), len(experiments))
        if position == len(experiments):
            experiments.append(point)
        elif position in queued:
            experiments[position] = point.with_unhashed(snapshot=experiments[position].plain["snapshot"])
        else:
            experiments[position] = point
        current.append(position)

    kept_rows = [row for position in current for row in rows_at[position]]
    to_run = {position: experiments[position] for position in current if position not in with_a_job}
    tasks = tasks_at(to_run, kept_rows)
    # A point with another budget or device has not left: it is measured again.
    replaced = {experiments[position].signature for position in current if position not in grid.current}
    left = [
        experiment
        for experiment in grid.current.values()
        if _identity(experiment) not in by_identity and experiment.signature not in replaced
    ]
    return Revision(experiments, current, tasks, kept_rows, left, list(code.edited_files))


def _identity(point: Experiment) -> str:
    """A text that is the same for two points if the results of one stand for the other."""
    values = {
        key: value
        for key, value in tree.leaves(point.plain)
        if value is not None  # which a later release's new keys are
        and (key in ("launcher.kind", *PLACEMENT_KEYS) or not tree.is_under(key, _NO_BEARING_ON_RESULTS))
    }
    return json.dumps([point.signature, values], sort_keys=True)
