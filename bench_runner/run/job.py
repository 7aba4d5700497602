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
from bench_runner.config.variants import with_its_original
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
from bench_runner.store.snapshots.taking import code_key
from bench_runner.store.snapshots.unpacked import UnpackedSnapshot, UnpackedSnapshots, config_to_run, git_columns
from bench_runner.store.snapshots.version import CodeVersion
from bench_runner.store.store import Store
from bench_runner.store.task import Task, planned_rows


@dataclass
class Job:
    """Runs tasks on one machine's devices."""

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
        self._git_cache: dict[object, Figures] = {}
        self._mirrors = UnpackedSnapshots(self.store, self.devices.pool.scratch_dir)

    def run(self, tasks: Iterable[Task], may_go_on: Callable[[], bool] = lambda: True) -> None:
        for task in tasks:
            if self.has_failed_fast or not may_go_on():
                return
            self.run_task(task)

    def run_task(self, task: Task) -> list[Row]:
        """Measures and saves the task's benchmarks as one run, and returns their rows."""
        rows = []
        experiment = task.experiment
        signature = experiment.signature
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
            if _fails_fast(experiment, rows[-1]):
                self.has_failed_fast = True
                break
        return rows

    def extent(self, config: Config, benchmark: str) -> Extent:
        """Builds the model in a worker on the CPU, and returns its sizes. Raises WorkerFailed."""
        plain = config.plain()
        unpacked = self._mirror_for(plain)
        config = config_to_run(plain, unpacked).model_copy(update={"world_size": 1})
        self.devices.pool.wait_until_ready()
        context = RunContext(self.devices.pool, CPU.name, Path(os.devnull), Deadline(config.timeout_s), unpacked)
        with WorkerFactory(config, benchmark, context) as factory, factory.worker("its sizes") as worker:
            return worker.call(Requests.extent, factory.build)

    def _mirror_for(self, plain: Tree) -> UnpackedSnapshot | None:
        """The unpacked snapshot that the config is to run from. None while the user's files will do."""
        return self._mirrors.of(self.code.to_run_from(plain))

    def _measure_one_version(self, benchmark: str, record: Record) -> Result:
        """Measures a benchmark, and again from a snapshot if the user's code was edited meanwhile."""
        plain = record.config
        unpacked = self._mirror_for(plain)
        result = self._measure(benchmark, record, unpacked)
        if not unpacked and not self.stop.is_set():
            unpacked = self._mirror_for(plain)
            if unpacked:  # Some of its processes may have seen the edit.
                result = self._measure(benchmark, record, unpacked)
        if unpacked:
            result.warnings.extend(unpacked.warnings(plain))
        result.warnings.extend(self.code.warnings(plain, result.values.get("source_files")))
        return result

    def _measure(self, benchmark: str, record: Record, unpacked: UnpackedSnapshot | None) -> Result:
        """Measures a benchmark once. It also fills in the record's environment, as the code and device get known."""
        record.environment.update(self._git_columns(record.config, unpacked))
        log = self.store.log_path(record.signature, record.run_id)
        pool = self.devices.pool
        pool.wait_until_ready()
        try:
            config = config_to_run(record.config, unpacked)
            run_device = self.devices.describe(self.devices.resolve(config.device))
            devices = self.devices.for_ranks(config.device_of(benchmark), config.ranks_of(benchmark))
            benchmark_device = self.devices.describe(devices[0])
            for plain in with_its_original(record.config):
                self._listings.check(plain)
        except UsageError as refusal:  # On a cluster, only the job can find that out.
            record.environment.update(self.devices.describe_machine())
            RunContext(pool, CPU.name, log, Deadline(None)).note(f"{benchmark}: {refusal}")
            return Result(benchmark, Status.ERROR, now(), str(refusal))
        record.environment.update(run_device)
        with self.devices.reserved(devices, self.listener.note, self.stop):
            context = RunContext(
                pool=pool,
                device=devices[0],
                log=log,
                deadline=Deadline(config.timeout_s),
                unpacked=unpacked,
                device_uuid=benchmark_device.get("device_uuid"),
                other_nodes=self.devices.other_nodes,
                report=self.listener.benchmark_advanced,
                cores=run_device["cpu_count"],
            )
            result = measure(config, benchmark, context)
        written = log.with_suffix(".files")
        if unpacked and unpacked.keep_written(written):
            result.warnings.append(f"It ran from a snapshot, so what it wrote is in {written.name}, beside its log.")
        if benchmark_device != run_device:
            result.values.update(dict.fromkeys(run_device) | benchmark_device)
        return result

    def _git_columns(self, plain: Tree, unpacked: UnpackedSnapshot | None) -> Figures:
        """The commit of the config's code, for which git is asked at most once a second.

        Code that was edited meanwhile runs from a mirror, which has its own columns.
        """
        if unpacked:
            return git_columns(plain, unpacked)
        key = (code_key(plain), int(time.monotonic()))
        if key not in self._git_cache:
            self._git_cache = {key: git_columns(plain, None)}
        return self._git_cache[key]

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: object) -> None:
        self._mirrors.__exit__(*error)


def _fails_fast(experiment: Experiment, row: Row) -> bool:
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
