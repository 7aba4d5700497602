"""For the implementation of a launcher."""

from bench_runner.launch.job import run_job
from bench_runner.launch.launcher import Launcher, Refused
from bench_runner.launch.listener import Listener
from bench_runner.store.rows import Row, sweep_rows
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
