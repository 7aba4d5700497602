"""Runs a sweep on this machine."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bench_runner.config.experiment import Experiment
from bench_runner.core.row import Row
from bench_runner.devices.spec import CPU, DeviceKind
from bench_runner.run.launcher import Launcher
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import libraries_of
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.store.snapshots.version import CodeVersion
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task, planned_rows

_NEEDED_LATER = ("bench_runner.run.lanes", "scipy.stats", "pandas", "bench_runner.store.parquet.collect")


@contextmanager
def machine(
    experiments: Sequence[Experiment], granted: DeviceKind | None = None, checks_devices: bool = True
) -> Iterator[Devices]:
    """Starts a fork server, and yields this machine's devices. Raises UsageError if an experiment's is missing."""
    with WorkerPool(libraries_of(experiments)) as pool:
        for module in _NEEDED_LATER:  # This process would only wait while the fork server imports torch.
            importlib.import_module(module)
        devices = Devices(pool, granted)
        if checks_devices:
            configs = [experiment.config for experiment in experiments]
            for wanted, ranks in dict.fromkeys((config.device, config.world_size) for config in configs):
                devices.describe(devices.for_ranks(wanted, ranks)[0])
        yield devices


def kind_of_auto() -> DeviceKind:
    """The kind of device that `device=auto` means on this machine."""
    with WorkerPool() as pool:
        return Devices(pool).gpu_kind or CPU


class LocalLauncher(Launcher):
    """Runs the tasks from this process, on all of the machine's free GPUs."""

    @contextmanager
    def prepared(self, tasks: Sequence[Task]) -> Iterator[Sequence[Task]]:
        with machine([task.experiment for task in tasks]) as self._devices:
            yield tasks

    def run(self, sweep: Sweep, tasks: Sequence[Task], earlier: Sequence[Row]) -> None:
        from bench_runner.run.lanes import run_tasks

        code = CodeVersion(self.store, self.listener.note, earlier)
        for task in tasks:  # also of the models whose turn comes later
            code.snapshot_of(task.experiment.plain)
        self.listener.sweep_started(sweep.id, planned_rows(tasks, sweep.id))
        run_tasks(self.store, sweep.id, tasks, self._devices, listener=self.listener, code=code)
