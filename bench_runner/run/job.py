"""A job: runs a part of a sweep, one benchmark at a time, and saves each result as it comes."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.listing import Listings
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import CPU, DeviceKind
from bench_runner.measure.measurement import measure
from bench_runner.protocol import Extent, Requests
from bench_runner.run.listener import Listener
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import libraries_of
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.other_nodes import OtherNode
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline
from bench_runner.status import Status, is_failure
from bench_runner.store.record import Record, Result, now
from bench_runner.store.rows import measured_row, planned_row
from bench_runner.store.snapshots.mirror import Mirror, Mirrors, config_to_run, git_columns
from bench_runner.store.snapshots.taking import code_key
from bench_runner.store.snapshots.version import CodeVersion
from bench_runner.store.store import Store
from bench_runner.store.task import Task, planned_rows


@dataclass
class Job:
    store: Store
    sweep_id: str
    devices: Devices
    listener: Listener
    code: CodeVersion
    # Set by another thread to end this job with KeyboardInterrupt, and save nothing more.
    stop: threading.Event = field(default_factory=threading.Event)
    has_failed_fast: bool = False

    def __post_init__(self) -> None:
        self._listings = Listings()
        self._checkouts: dict[object, Figures] = {}
        self._mirrors = Mirrors(self.store, self.devices.pool.scratch_dir)

    def run(self, tasks: Iterable[Task], may_go_on: Callable[[], bool] = lambda: True) -> None:
        for task in tasks:
            if self.has_failed_fast or not may_go_on():
                return
            self.run_task(task)

    def run_task(self, task: Task) -> list[Row]:
        rows = []
        experiment, signature = task.experiment, task.experiment.signature
        environment = {"snapshot": self.code.snapshot_of(experiment.plain)}
        run_id = self.store.start_run(signature, self.sweep_id, task.position)
        record = Record(str(run_id), signature, experiment.plain, environment, [])
        for benchmark in task.benchmarks:
            self.listener.benchmark_started(planned_row(experiment, benchmark, self.sweep_id, task.position))
            result = self._measure_one_version(benchmark, record)
            if self.stop.is_set():
                raise KeyboardInterrupt
            record.results.append(result)
            rows.append(measured_row(record, result))
            try:
                record.save(self.store.record_path(signature, run_id))
            finally:  # If the disk is full, the figures at least reach the screen.
                self.listener.benchmark_finished(rows[-1])
            if _stops(experiment, rows[-1]):
                self.has_failed_fast = True
                break
        return rows

    def extent(self, config: Config, benchmark: str) -> Extent:
        """Raises WorkerFailed."""
        mirror = self._mirrors.of(self.code.to_run_from(plain := config.plain()))
        config = config_to_run(plain, mirror).model_copy(update={"world_size": 1})
        self.devices.pool.wait_until_ready()
        site = RunContext(self.devices.pool, CPU.name, Path(os.devnull), Deadline(config.timeout_s), mirror)
        with WorkerFactory(config, benchmark, site) as subject, subject.worker("its sizes") as worker:
            return worker.call(Requests.extent, subject.build)

    def _measure_one_version(self, benchmark: str, record: Record) -> Result:
        plain = record.config
        mirror = self._mirrors.of(self.code.to_run_from(plain))
        result = self._measure(benchmark, record, mirror)
        # Some of its processes may have seen an edit.
        if not mirror and not self.stop.is_set() and (mirror := self._mirrors.of(self.code.to_run_from(plain))):
            result = self._measure(benchmark, record, mirror)
        result.warnings.extend(mirror.warnings(plain) if mirror else ())
        result.warnings.extend(self.code.warnings(plain, result.values.get("source_files")))
        return result

    def _measure(self, benchmark: str, record: Record, mirror: Mirror | None) -> Result:
        """Also fills in the record's environment, once the code and the device are known."""
        record.environment.update(self._git_columns(record.config, mirror))
        log, pool = self.store.log_path(record.signature, record.run_id), self.devices.pool
        pool.wait_until_ready()
        try:
            config = config_to_run(record.config, mirror)
            main = self.devices.describe(self.devices.resolve(config.device))
            devices = self.devices.for_ranks(config.device_of(benchmark), config.ranks_of(benchmark))
            described = self.devices.describe(devices[0])
            self._listings.check(record.config)
        except UsageError as refusal:  # On a cluster, only the job can find that out.
            record.environment.update(self.devices.describe_machine())
            RunContext(pool, CPU.name, log, Deadline(None)).note(f"{benchmark}: {refusal}")
            return Result(benchmark, Status.ERROR, now(), str(refusal))
        record.environment.update(main)
        with self.devices.reserved(devices, self.listener.note, self.stop):
            more = (described.get("device_uuid"), self.devices.other_nodes, self.listener.benchmark_advanced)
            result = measure(
                config, benchmark, RunContext(pool, devices[0], log, Deadline(config.timeout_s), mirror, *more)
            )
        if mirror and mirror.keep_written(kept := log.with_suffix(".files")):
            result.warnings.append(f"It ran from a snapshot, so what it wrote is in {kept.name}, beside its log.")
        if described != main:
            result.values.update(dict.fromkeys(main) | described)
        return result

    def _git_columns(self, plain: Tree, mirror: Mirror | None) -> Figures:
        """git is asked once a second. Code that was edited meanwhile runs from a mirror, which has its own columns."""
        if mirror:
            return git_columns(plain, mirror)
        if (key := (code_key(plain), int(time.monotonic()))) not in self._checkouts:
            self._checkouts = {key: git_columns(plain, None)}
        return self._checkouts[key]

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        self._mirrors.__exit__(*error)


def _stops(experiment: Experiment, row: Row) -> bool:
    return bool(experiment.plain["fail_fast"]) and is_failure(row["status"], experiment.plain["strict"])


def run_job(
    store: Store,
    sweep_id: str,
    tasks: Sequence[Task],
    listener: Listener | None = None,
    granted: DeviceKind | None = None,
    other_nodes: Sequence[OtherNode] = (),
) -> bool:
    """Measures the tasks in this process and saves them. A launcher calls it wherever it has placed them.

    `granted` is the kind of device that a scheduler has reserved. Returns False if `fail_fast` ended it.
    """
    listener = listener or Listener()
    with (
        WorkerPool(libraries_of(task.experiment for task in tasks)) as pool,
        Job(store, sweep_id, Devices(pool, granted, other_nodes), listener, CodeVersion(store, listener.note)) as job,
    ):
        listener.sweep_started(sweep_id, planned_rows(tasks, sweep_id))
        job.run(tasks)
    return not job.has_failed_fast
