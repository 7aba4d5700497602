"""Starts, resumes and cancels sweeps, with whichever launcher they name."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psutil

from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.core.atomic import refusing_unwritable
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import DeviceKind
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.launcher import Launcher, Preview, Refused, launcher_for
from bench_runner.run.listener import Listener
from bench_runner.run.local import kind_of_auto
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.slurm import control
from bench_runner.store.rows import sweep_rows
from bench_runner.store.snapshots.version import as_measured_so_far
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, Submission, submissions_of
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task, planned_rows, tasks_at, tasks_of

_CANCEL_WAIT_S = 90


@dataclass(frozen=True)
class Outcome:
    """Where a sweep stands when its launcher returns."""

    sweep: Sweep
    stopped_by: str | None = None  # why it ended early
    submission: Submission | None = None  # if it went to SLURM, where it is now on its own
    is_interrupted: bool = False  # by Ctrl-C or a signal


def device_kind_for(config: Config) -> DeviceKind:
    """The kind that the config's `device` will come to. Where only a job could tell, this machine stands in."""
    return config.launcher.granted(config.device) or kind_of_auto()


def dry_run(store: Store, plan: Plan, listener: Listener) -> tuple[list[Row], Preview | None]:
    """Saves the experiments, so that their signatures reproduce. Returns their rows, and the jobs that would run."""
    tasks = tasks_of(plan.experiments)
    store.save_experiments(plan.experiments)
    return planned_rows(tasks, None), launcher_for(plan.config.launcher, store, listener).preview(tasks)


def start(store: Store, plan: Plan, command: str, listener: Listener, is_grid: bool = False) -> Outcome:
    """Makes a new sweep of the plan, and runs or submits it."""
    check_and_fetch(store, plan.experiments)
    launcher = launcher_for(plan.config.launcher, store, listener)
    with (
        launcher.prepared(tasks_of(plan.experiments)) as tasks,
        new_sweep(store, [task.experiment for task in tasks], plan.config.name, command, is_grid) as sweep,
    ):
        return run_claimed(launcher, sweep, tasks, [])


@contextmanager
def new_sweep(
    store: Store, experiments: Sequence[Experiment], name: str | None, command: str, is_grid: bool = False
) -> Iterator[Sweep]:
    """Yields a new sweep that this command has claimed. If its jobs are refused, it is removed again."""
    with refusing_unwritable():
        store.save_experiments(experiments)
        sweep = Sweep.create(store.sweeps_dir, experiments, name, command, is_grid)
    try:
        with sweep.claimed():
            yield sweep
    except Refused:
        shutil.rmtree(sweep.folder, ignore_errors=True)
        raise


def resume(
    store: Store,
    sweep: Sweep,
    retry: bool,
    listener: Listener,
    relaunch: Callable[[Tree], Tree] = lambda plain: plain,
) -> Outcome:
    """Runs what is neither finished nor queued, and with `retry` what failed. `relaunch` changes the launcher."""
    if sweep.imported:
        raise UsageError(f"Sweep {sweep.id} was imported. To run it here: bench-runner reproduce {sweep.id}")
    if any(not job.assignments for submission in submissions_of(sweep) for job in submission.jobs):
        raise UsageError(f"Sweep {sweep.id} stands for a whole command. To finish it, run that again: {sweep.command}")
    with sweep.claimed():
        activity = certain_activity(sweep)
        queued = activity.queued_positions
        earlier = sweep_rows(store, sweep, activity)
        tasks = [
            replace(task, experiment=replace(task.experiment, plain=relaunch(task.experiment.plain)))
            for task in tasks_at(sweep.current, earlier, retry)
            if task.position not in queued
        ]
        if not tasks:
            return Outcome(sweep)
        if not retry:  # which is how mended code is tried
            tasks = as_measured_so_far(store, tasks, earlier, listener.note)
        check_and_fetch(store, [task.experiment for task in tasks])
        launcher = launcher_for(tasks[0].experiment.config.launcher, store, listener)
        with launcher.prepared(tasks) as prepared:
            return run_claimed(launcher, sweep, prepared, earlier)


def certain_activity(sweep: Sweep) -> Activity:
    """Who is working on the sweep. Raises UsageError if SLURM cannot say."""
    activity = Activity.of(sweep)
    doubts = [state.doubt for state in activity.jobs if state.doubt]
    if doubts:
        raise UsageError(f"Cannot tell which jobs of sweep {sweep.id} are still queued. {doubts[0]}")
    return activity


def run_claimed(launcher: Launcher, sweep: Sweep, tasks: Sequence[Task], earlier: Sequence[Row]) -> Outcome:
    """Runs or submits tasks of a sweep that this command has claimed."""
    try:
        with signals_interrupt():
            return Outcome(sweep, submission=launcher.run(sweep, tasks, earlier))
    except KeyboardInterrupt:
        return Outcome(sweep, stopped_by="Interrupted.", is_interrupted=True)
    except Refused:
        raise
    except BenchError as error:
        return Outcome(sweep, stopped_by=str(error))


def cancel(sweep: Sweep) -> bool:
    """Stops the sweep's jobs or its command. Returns False if nothing was running or queued."""
    return control.cancel(sweep) or _stop_command(sweep)


def _stop_command(sweep: Sweep) -> bool:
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
