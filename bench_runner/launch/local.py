"""Runs a sweep on this machine."""

import importlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

from bench_runner.errors import BenchError, UsageError
from bench_runner.experiment.tree import Tree
from bench_runner.launch.code.version import CodeVersion
from bench_runner.launch.devices import Devices
from bench_runner.launch.head_start import take_pool
from bench_runner.launch.job import Listener
from bench_runner.launch.lanes import run_tasks
from bench_runner.launch.preflight import libraries_of
from bench_runner.launch.task import Task, planned_rows
from bench_runner.launch.workers import WorkerPool
from bench_runner.results.store import Store
from bench_runner.results.sweep import Sweep
from bench_runner.results.table import Row

INTERRUPTED = "Interrupted."
_CANCEL_WAIT_S = 90
_NEEDED_LATER = ("scipy.special", "pandas", "bench_runner.results.collect")


@contextmanager
def machine(configs: Sequence[Tree], granted: str | None = None) -> Iterator[Devices]:
    """Raises UsageError if a device is missing."""
    libraries = libraries_of(configs)
    with take_pool(libraries) or WorkerPool(libraries) as pool:
        for module in _NEEDED_LATER:  # This process would only wait while the fork server imports torch.
            importlib.import_module(module)
        devices = Devices(pool, granted)
        for wanted, ranks in dict.fromkeys((config["device"], config["world_size"]) for config in configs):
            devices.describe(devices.for_ranks(wanted, ranks)[0])
        yield devices


def has_gpu() -> bool:
    with WorkerPool() as pool:
        return Devices(pool).gpu_count > 0


def run(
    store: Store, sweep: Sweep, tasks: Sequence[Task], devices: Devices, listener: Listener, earlier: Sequence[Row] = ()
) -> str | None:
    """Returns why it ended early, if it did. `earlier` are the rows that the sweep has already."""
    try:
        with signals_interrupt():
            code = CodeVersion(store, listener.note, earlier)
            for task in tasks:  # also of the models whose turn comes later
                code.snapshot_of(task.experiment.config)
            listener.sweep_started(sweep.id, planned_rows(tasks, sweep.id))
            run_tasks(store, sweep.id, tasks, devices, listener, code)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BenchError as error:
        return str(error)
    return None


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
def signals_interrupt() -> Iterator[None]:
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
