"""Runs a sweep on this machine."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from bench_runner import extras
from bench_runner.errors import BenchError, UsageError
from bench_runner.experiment.config import Config
from bench_runner.experiment.digests import digests_for
from bench_runner.experiment.experiment import Experiment, Plan
from bench_runner.experiment.pins import check_pinned_files
from bench_runner.experiment.sources import fetch_source
from bench_runner.launch.devices import Devices
from bench_runner.launch.job import Job, Listener, Task
from bench_runner.launch.workers import WorkerPool
from bench_runner.results.files import CannotWrite
from bench_runner.results.store import Store
from bench_runner.results.sweep import Sweep
from bench_runner.results.table import Row, planned_row, sweep_rows
from bench_runner.status import Status, is_failure

_CANCEL_WAIT_S = 90


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    stopped_by: str | None = None  # why it ended early


def run_plan(store: Store, plan: Plan, command: str, listener: Listener) -> Outcome:
    tasks = _tasks(plan)
    with _checked_machine(tasks) as (pool, devices), _new_sweep(store, plan, command) as sweep:
        return _run(store, sweep, tasks, pool, devices, listener)


@contextmanager
def growing_sweep(
    store: Store, like: Plan, command: str, listener: Listener
) -> Iterator[Callable[[Experiment], list[Row]]]:
    """A sweep that starts empty. Yields the function that adds an experiment, runs it and returns its rows."""
    with (
        _checked_machine(_tasks(like)) as (pool, devices),
        _new_sweep(store, like, command, is_empty=True) as sweep,
        _signals_interrupt(),
    ):
        job = Job(store, sweep.id, pool, devices, listener)
        listener.sweep_started(sweep.id, [])

        def measure(experiment: Experiment) -> list[Row]:
            store.save_experiment(experiment)
            return job.run_task(Task(sweep.extend(experiment), experiment, tuple(experiment.benchmarks)))

        yield measure


def runs_on_gpu(device: str) -> bool:
    if device != "auto":
        return device != "cpu"
    with WorkerPool() as pool:
        return Devices(pool).resolve(device) != "cpu"


def _tasks(plan: Plan) -> list[Task]:
    return [Task(position, e, tuple(e.benchmarks)) for position, e in enumerate(plan.experiments)]


@contextmanager
def _new_sweep(store: Store, plan: Plan, command: str, is_empty: bool = False) -> Iterator[Sweep]:
    try:
        if not is_empty:
            save_experiments(store, plan)
        sweep = Sweep.create(store.sweeps_dir, [] if is_empty else plan.experiments, plan.options["name"], command)
    except CannotWrite as error:
        raise UsageError(f"{error} Choose another output_dir.") from None
    with sweep.claimed():
        yield sweep


def save_experiments(store: Store, plan: Plan) -> None:
    for experiment in {experiment.signature: experiment for experiment in plan.experiments}.values():
        store.save_experiment(experiment)
    digests_for(plan.options["output_dir"]).save()


def resume(store: Store, sweep: Sweep, retry: bool, listener: Listener) -> Outcome:
    """Runs what is unfinished, and with `retry` what failed."""
    with sweep.claimed():
        done = {
            (row["position"], row["benchmark"])
            for row in sweep_rows(store, sweep)
            if row["status"] != Status.CANCELLED and not (retry and is_failure(row["status"]))
        }
        tasks = [
            Task(position, experiment, benchmarks)
            for position, experiment in enumerate(sweep.experiments)
            if (benchmarks := tuple(name for name in experiment.benchmarks if (position, name) not in done))
        ]
        if not tasks:
            return Outcome(sweep)
        with _checked_machine(tasks) as (pool, devices):
            return _run(store, sweep, tasks, pool, devices, listener)


def cancel(sweep: Sweep) -> bool:
    """Stops the command that runs the sweep, as Ctrl-C would. Returns False if none does."""
    claim = sweep.live_claim()
    if claim is None:
        return False
    if not claim.is_here:
        raise UsageError(f"Sweep {sweep.id} is running on {claim.host}. Cancel it there.")
    try:
        psutil.Process(claim.pid).terminate()
    except psutil.AccessDenied:
        raise UsageError(f"Sweep {sweep.id} is being run by another user, as process {claim.pid}.") from None
    except psutil.NoSuchProcess:
        pass
    give_up = time.monotonic() + _CANCEL_WAIT_S
    while sweep.live_claim():
        if time.monotonic() > give_up:
            raise BenchError(f"Process {claim.pid} was told to stop, but is still running.")
        time.sleep(0.1)
    return True


@contextmanager
def _checked_machine(tasks: Sequence[Task]) -> Iterator[tuple[WorkerPool, Devices]]:
    """Raises UsageError if a library, a file or a device is missing. Downloads what workers will read."""
    preloads: dict[str, None] = {}
    for task in tasks:
        config = Config.model_validate(task.experiment.config)
        check_pinned_files(task.experiment.config)
        for library in set(config.libraries) - set(preloads):
            extras.require(library.partition(".")[0], f"model={config.model.label}")
            preloads[library] = None
    with WorkerPool(preloads) as pool:
        for model in {repr(t.experiment.config["model"]): t.experiment.config["model"] for t in tasks}.values():
            fetch_source(model)
        devices = Devices(pool)
        for wanted in dict.fromkeys(task.experiment.config["device"] for task in tasks):
            devices.describe(devices.resolve(wanted))
        yield pool, devices


def _run(
    store: Store, sweep: Sweep, tasks: Sequence[Task], pool: WorkerPool, devices: Devices, listener: Listener
) -> Outcome:
    rows = [planned_row(t.experiment, name, sweep.id, t.position) for t in tasks for name in t.benchmarks]
    try:
        with _signals_interrupt():
            listener.sweep_started(sweep.id, rows)
            Job(store, sweep.id, pool, devices, listener).run(tasks)
    except KeyboardInterrupt:
        return Outcome(sweep, "Interrupted.")
    except BenchError as error:
        return Outcome(sweep, str(error))
    return Outcome(sweep)


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Makes `kill` and a closed terminal act like Ctrl-C. Under nohup, SIGHUP stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
