"""For the implementation of a launcher."""

from bench_runner.core.row import Row
from bench_runner.run.job import run_job
from bench_runner.run.launcher import Launcher, Refused
from bench_runner.run.listener import Listener
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task, in_groups, planned_rows

__all__ = [
    "Launcher",
    "Listener",
    "Refused",
    "Row",
    "Store",
    "Sweep",
    "Task",
    "in_groups",
    "planned_rows",
    "run_job",
    "sweep_rows",
]
