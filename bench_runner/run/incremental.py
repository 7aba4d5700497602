"""A sweep that starts empty, for a command that chooses each experiment by the last one's result."""

import math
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
from bench_runner.store.rows import sweep_rows, without_shell_lines
from bench_runner.store.snapshots.version import CodeVersion
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task

_MODEL = "model.json"


def was_cut_off(row: Row) -> bool:
    """Its time may also have run out in its check or its pairs, which leaves it `ok`."""
    return bool((row["elapsed_s"] or 0) >= (row["config"]["timeout_s"] or math.inf))


class IncrementalSweep:
    """When the command is run again, the experiments that come as before are answered from the store."""

    def __init__(self, sweep: Sweep, job: Job) -> None:
        self._sweep = sweep
        self._job = job
        self._began_at = now()
        self.earlier = [row for row in sweep_rows(job.store, sweep) if row["run_id"]]
        self._unused = list(self.earlier)

    def forget_other_models(self, config: Config, benchmark: str) -> None:
        """Drops the earlier rows, if the model that is built today is not the one that they measured."""
        try:
            digest = self.extent(config, benchmark)["model_digest"]
        except WorkerFailed:  # The first probe will say why.
            digest = None
        file = self._sweep.folder / _MODEL
        known = read_json(file, ("digest", "since")) if file.exists() else {"digest": "unknown"}
        if known["digest"] != digest:
            known = {"digest": digest, "since": now()}
            write_json(file, known)
        self.earlier = [row for row in self.earlier if row["started_at"] >= known["since"]]
        self._unused = list(self.earlier)

    def __call__(self, experiment: Experiment) -> list[Row]:
        """Adds the experiment, runs it and returns its rows."""
        if rows := self.stored(experiment):
            self._unused = [row for row in self._unused if row not in rows]
            return rows
        return self.run(self.add(experiment))

    def stored(self, experiment: Experiment) -> list[Row]:
        same = [row for row in self._unused if self._answers(row, experiment)]
        return [row for row in same if row["position"] == same[0]["position"]]

    def add(self, experiment: Experiment) -> int:
        self._job.store.save_experiments([experiment])
        return self._sweep.extend(experiment)

    def run(self, position: int) -> list[Row]:
        experiment = self._sweep.experiments[position]
        return self._job.run_task(Task(position, experiment, tuple(experiment.benchmarks)))

    def extent(self, config: Config, benchmark: str) -> Extent:
        return self._job.extent(config, benchmark)

    def is_own(self, row: Row) -> bool:
        """Whether this command measured it."""
        return bool(row["sweep_id"] == self._sweep.id) and row["started_at"] >= self._began_at

    def has_code_of(self, plain: Tree, row: Row) -> bool:
        return self._job.code.has_code_of(plain, row["snapshot"])

    def _answers(self, row: Row, experiment: Experiment) -> bool:
        plain, devices = experiment.plain, self._job.devices
        limit_s = row["config"]["timeout_s"]
        return (
            row["config"] == without_shell_lines(plain) | {"timeout_s": limit_s}
            and not (was_cut_off(row) and (plain["timeout_s"] or math.inf) > limit_s)
            and self.has_code_of(plain, row)
            and row["device_name"] == devices.describe(devices.resolve(plain["device"]))["device_name"]
        )


@contextmanager
def growing(store: Store, sweep: Sweep, devices: Devices, listener: Listener) -> Iterator[IncrementalSweep]:
    with signals_interrupt(), Job(store, sweep.id, devices, listener, CodeVersion(store, listener.note)) as job:
        listener.sweep_started(sweep.id, [])
        yield IncrementalSweep(sweep, job)
