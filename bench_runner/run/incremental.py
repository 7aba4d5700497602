"""A sweep that starts empty, for a command that chooses each experiment by the last one's result."""

from collections.abc import Iterator
from contextlib import contextmanager

from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.protocol import Extent
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.job import Job
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.store.json_files import read_json, write_json
from bench_runner.store.record import now
from bench_runner.store.rows import sweep_rows
from bench_runner.store.snapshots.version import CodeVersion
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task

_MODEL_FILE = "model.json"  # the digest of the model that the sweep measures, and since when


class IncrementalSweep:
    """Adds experiments to a sweep and runs them, one at a time. `earlier` has the rows of earlier commands."""

    def __init__(self, sweep: Sweep, job: Job) -> None:
        self._sweep = sweep
        self._job = job
        self._began_at = now()
        self.earlier = [row for row in sweep_rows(job.store, sweep) if row["run_id"]]

    def forget_other_models(self, config: Config, benchmark: str) -> None:
        """Drops the earlier rows, if the model that is built today is not the one that they measured."""
        try:
            digest = self.extent(config, benchmark)["model_digest"]
        except WorkerFailed:  # The first probe will say why.
            digest = None
        file = self._sweep.folder / _MODEL_FILE
        known = read_json(file, ("digest", "since")) if file.exists() else {"digest": "unknown"}
        if known["digest"] != digest:
            known = {"digest": digest, "since": now()}
            write_json(file, known)
        self.earlier = [row for row in self.earlier if row["started_at"] >= known["since"]]

    def add(self, experiment: Experiment) -> int:
        """Adds the experiment to the sweep's plan, and returns its position."""
        self._job.store.save_experiments([experiment])
        return self._sweep.extend(experiment)

    def run(self, position: int) -> list[Row]:
        """Measures the experiment at that position, and returns its rows."""
        experiment = self._sweep.experiments[position]
        return self._job.run_task(Task(position, experiment, tuple(experiment.benchmarks)))

    def extent(self, config: Config, benchmark: str) -> Extent:
        return self._job.extent(config, benchmark)

    def is_from_this_command(self, row: Row) -> bool:
        """Whether this command measured the row."""
        return bool(row["sweep_id"] == self._sweep.id) and row["started_at"] >= self._began_at

    def has_code_of(self, plain: Tree, row: Row) -> bool:
        """Whether the row ran the code that the config would run now."""
        return self._job.code.has_code_of(plain, row["snapshot"])


@contextmanager
def incremental_sweep(store: Store, sweep: Sweep, devices: Devices, listener: Listener) -> Iterator[IncrementalSweep]:
    """Yields the sweep, ready to grow on these devices."""
    with signals_interrupt(), Job(store, sweep.id, devices, listener, CodeVersion(store, listener.note)) as job:
        listener.sweep_started(sweep.id, [])
        yield IncrementalSweep(sweep, job)
