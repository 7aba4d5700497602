"""A job: runs a part of a sweep, one benchmark at a time, and saves each result as it comes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from bench_runner.experiment.config import Config
from bench_runner.experiment.experiment import Experiment
from bench_runner.launch.checkout import describe_checkout
from bench_runner.launch.devices import Devices
from bench_runner.launch.measurement import measure
from bench_runner.launch.subject import Site
from bench_runner.launch.workers import Deadline, WorkerPool
from bench_runner.results.record import Record
from bench_runner.results.store import Store
from bench_runner.results.table import Row, measured_row, planned_row
from bench_runner.status import is_failure


@dataclass(frozen=True)
class Task:
    """The benchmarks that are still to run at one position of a sweep's plan."""

    position: int
    experiment: Experiment
    benchmarks: tuple[str, ...]


class Listener(Protocol):
    def sweep_started(self, sweep_id: str, rows: Sequence[Row]) -> None:
        """`rows` are those about to be measured, if that is known."""

    def benchmark_started(self, row: Row) -> None: ...

    def benchmark_finished(self, row: Row) -> None: ...


class Job:
    def __init__(self, store: Store, sweep_id: str, pool: WorkerPool, devices: Devices, listener: Listener) -> None:
        self._store = store
        self._sweep_id = sweep_id
        self._pool = pool
        self._devices = devices
        self._listener = listener

    def run(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if _stops(task.experiment, self.run_task(task)[-1]):
                return

    def run_task(self, task: Task) -> list[Row]:
        rows = []
        experiment, signature = task.experiment, task.experiment.signature
        config = Config.model_validate(experiment.config)
        main_device = self._devices.resolve(config.device)
        environment = self._devices.describe(main_device) | describe_checkout(experiment.config)
        environment["slurm_job_id"] = os.environ.get("SLURM_JOB_ID")
        run_id = self._store.start_run(signature, self._sweep_id, task.position)
        record = Record(str(run_id), signature, experiment.config, environment, [])
        for benchmark in task.benchmarks:
            self._listener.benchmark_started(planned_row(experiment, benchmark, self._sweep_id, task.position))
            self._pool.wait_until_ready()
            device = self._devices.resolve(config.device_of(benchmark))
            site = Site(self._pool, device, self._store.log_path(signature, run_id), Deadline(config.timeout_s))
            result = measure(config, benchmark, site)
            if device != main_device:
                result.values.update(
                    dict.fromkeys(self._devices.describe(main_device)) | self._devices.describe(device)
                )
            record.results.append(result)
            rows.append(measured_row(record, result))
            try:
                record.save(self._store.record_path(signature, run_id))
            finally:  # If the disk is full, the figures at least reach the screen.
                self._listener.benchmark_finished(rows[-1])
            if _stops(experiment, rows[-1]):
                break
        return rows


def _stops(experiment: Experiment, row: Row) -> bool:
    return experiment.config["fail_fast"] and is_failure(row["status"], experiment.config["strict"])
