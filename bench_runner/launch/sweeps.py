"""Starts, resumes and cancels sweeps, with whichever launcher they name."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from bench_runner.errors import UsageError
from bench_runner.experiment.experiment import Experiment, Plan
from bench_runner.experiment.launcher_config import SlurmLauncher
from bench_runner.experiment.tree import Tree
from bench_runner.launch import local
from bench_runner.launch.code.snapshots import Snapshots
from bench_runner.launch.code.version import as_measured_so_far
from bench_runner.launch.job import Listener
from bench_runner.launch.preflight import check_and_fetch
from bench_runner.launch.slurm import control, submit
from bench_runner.launch.slurm.packing import granted_device, pack
from bench_runner.launch.task import tasks_of
from bench_runner.results.files import CannotWrite
from bench_runner.results.store import Store
from bench_runner.results.submission import Activity, Submission, submissions_of
from bench_runner.results.sweep import Sweep
from bench_runner.results.table import sweep_rows


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    stopped_by: str | None = None  # why it ended early
    submission: Submission | None = None  # if it went to SLURM, where it is now on its own


def is_on_slurm(config: Tree) -> bool:
    return bool(config["launcher"]["kind"] == "slurm")


def asks_for_gpus(config: Tree) -> bool:
    """Whether its launcher's own keys do. Then `auto` is to mean a GPU, whatever it came to in an earlier run."""
    return is_on_slurm(config) and bool(SlurmLauncher.model_validate(config["launcher"]).asks_for_gpus)


def runs_on_gpu(config: Tree) -> bool:
    if config["device"] != "auto":
        return bool(config["device"] != "cpu")
    return granted_device(config) == "cuda" if is_on_slurm(config) else local.has_gpu()


def start(store: Store, plan: Plan, command: str, listener: Listener) -> Outcome:
    """Runs a plan here, or submits it."""
    configs, name = [experiment.config for experiment in plan.experiments], plan.options["name"]
    check_and_fetch(store, configs)
    if not is_on_slurm(plan.options):
        with local.machine(configs) as devices, new_sweep(store, plan.experiments, name, command) as sweep:
            return Outcome(sweep, local.run(store, sweep, tasks_of(plan.experiments), devices, listener))
    submit.check_cluster(store)
    experiments = freeze(store, plan.experiments, listener.note)
    arrays = pack(store, tasks_of(experiments), listener.note)
    with new_sweep(store, experiments, name, command) as sweep:
        return Outcome(sweep, submission=submit.submit_sweep(store, sweep, arrays, listener.note))


def freeze(store: Store, experiments: Sequence[Experiment], warn: Callable[[str], None]) -> list[Experiment]:
    with _as_usage_error():
        return Snapshots(store, warn).frozen(experiments)


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except CannotWrite as error:
        raise UsageError(f"{error} Choose another output_dir.") from None


@contextmanager
def new_sweep(store: Store, experiments: Sequence[Experiment], name: str | None, command: str) -> Iterator[Sweep]:
    """Claimed by this command. If SLURM refuses its jobs, it is removed again."""
    with _as_usage_error():
        store.save_experiments(experiments)
        sweep = Sweep.create(store.sweeps_dir, experiments, name, command)
    try:
        with sweep.claimed():
            yield sweep
    except submit.Refused:
        shutil.rmtree(sweep.folder, ignore_errors=True)
        raise


def resume(
    store: Store,
    sweep: Sweep,
    retry: bool,
    listener: Listener,
    relaunch: Callable[[Tree], Tree] = lambda config: config,
) -> Outcome:
    """Runs what is neither finished nor queued, and with `retry` what failed. `relaunch` changes the launcher."""
    if any(not job.assignments for submission in submissions_of(sweep) for job in submission.jobs):
        raise UsageError(f"Sweep {sweep.id} stands for a whole command. To finish it, run that again: {sweep.command}")
    with sweep.claimed():
        activity = Activity.of(sweep)
        if doubts := [state.doubt for state in activity.jobs if state.doubt]:
            raise UsageError(f"Cannot tell which jobs of sweep {sweep.id} are still queued. {doubts[0]}")
        queued, earlier = activity.queued_positions, sweep_rows(store, sweep, activity)
        tasks = [
            replace(task, experiment=replace(task.experiment, config=relaunch(task.experiment.config)))
            for task in tasks_of(sweep.experiments, earlier, retry)
            if task.position not in queued
        ]
        if not tasks:
            return Outcome(sweep)
        if not retry:  # which is how mended code is tried
            tasks = as_measured_so_far(store, tasks, earlier, listener.note)
        configs = [task.experiment.config for task in tasks]
        check_and_fetch(store, configs)
        if not is_on_slurm(configs[0]):
            with local.machine(configs) as devices:
                return Outcome(sweep, local.run(store, sweep, tasks, devices, listener, earlier))
        submit.check_cluster(store)
        frozen = freeze(store, [task.experiment for task in tasks], listener.note)
        tasks = [replace(task, experiment=experiment) for task, experiment in zip(tasks, frozen, strict=True)]
        arrays = pack(store, tasks, listener.note)
        return Outcome(sweep, submission=submit.submit_sweep(store, sweep, arrays, listener.note))


def cancel(sweep: Sweep) -> bool:
    """Returns False if nothing was running or queued."""
    return control.cancel(sweep) or local.cancel(sweep)
