"""A sweep that starts empty, for a command that chooses each experiment by the last one's result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bench_runner.launch.interrupts import signals_interrupt
from bench_runner.launch.job import Job
from bench_runner.launch.listener import Listener
from bench_runner.plan.experiment import Experiment
from bench_runner.snapshots.version import CodeVersion
from bench_runner.store.rows import Row, sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task
from bench_runner.supervisor.machine import Devices


@contextmanager
def growing(
    store: Store, sweep: Sweep, devices: Devices, listener: Listener
) -> Iterator[Callable[[Experiment], list[Row]]]:
    """Yields the function that adds an experiment, runs it and returns its rows.

    In a job that was requeued, the experiments that come again as before are answered from the store.
    """
    earlier = [row for row in sweep_rows(store, sweep) if row["run_id"]]
    kind = devices.describe(devices.resolve(earlier[0]["config"]["device"]))["device_name"] if earlier else None

    def measure(experiment: Experiment) -> list[Row]:
        same = [row for row in earlier if row["config"] == experiment.plain and row["device_name"] == kind]
        if rows := [row for row in same if row["position"] == same[0]["position"]]:
            earlier[:] = [row for row in earlier if row not in rows]
            return rows
        store.save_experiments([experiment])
        return job.run_task(Task(sweep.extend(experiment), experiment, tuple(experiment.benchmarks)))

    with signals_interrupt(), Job(store, sweep.id, devices, listener, CodeVersion(store, listener.note)) as job:
        listener.sweep_started(sweep.id, [])
        yield measure
