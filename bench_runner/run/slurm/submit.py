"""Submits a sweep's jobs: all of them, or none."""

import io
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path

from bench_runner.core.errors import UsageError
from bench_runner.run.command_job import JobRequest
from bench_runner.run.launcher import Refused
from bench_runner.run.slurm import node
from bench_runner.run.slurm.packing import Array, Load
from bench_runner.run.slurm.spec import SlurmSpec
from bench_runner.store import scheduler
from bench_runner.store.store import Store
from bench_runner.store.submission import Assignment, Submission, SubmittedJob, next_submission_folder
from bench_runner.store.sweep import Sweep, current_user

_COLLECTOR_MINUTES = 15
_COLLECTOR_OPTIONS = ("reservation", "wckey", "export", "comment")
# What to try, by a pattern in SLURM's refusal.
_HINTS = {
    "feature": "`sinfo -o %f` lists what launcher.constraint can be.",
    "gres|generic resource|node configuration": "`sinfo -o '%P %G %c %m'` lists the nodes. device=cpu asks for no GPU.",
    "account": "Check launcher.account and launcher.partition.",
    "submit.?(job)?.?limit|MaxSubmit": "Pack the sweep into fewer jobs with launcher.jobs=N.",
    "qos": "Check launcher.qos.",
}


def check_cluster(store: Store) -> None:
    """Raises UsageError unless jobs can be submitted from here."""
    if re.search(r"[%\\\n]", str(store.root)):
        raise UsageError(f"SLURM would read {store.root} as a pattern. Choose an output_dir without % or \\.")
    scheduler.warning_signal()
    try:
        scheduler.cluster()
    except scheduler.NoAnswer as error:
        raise UsageError(f"launcher=slurm: {error} Run it on a login node, or use launcher=local.") from None


def submit_sweep(store: Store, sweep: Sweep, arrays: Sequence[Array], warn: Callable[[str], None]) -> Submission:
    """Submits the arrays, and a job that rebuilds the parquet files after them."""
    folder = next_submission_folder(sweep)
    jobs: list[SubmittedJob] = []
    with _all_or_none(folder) as array_ids:
        for array in arrays:
            calls = [partial(node.run_sweep_job, str(folder))] * len(array.loads)
            after = array_ids[-1:] if array.waits_for_previous else []
            ids = _send(folder, array.launcher, calls, after)
            array_ids.append(scheduler.array_of(ids[0]))
            launcher = array.loads[0].tasks[0].experiment.plain["launcher"]
            jobs += [
                SubmittedJob(folder, job_id, launcher, _assignments(store, sweep, load))
                for job_id, load in zip(ids, array.loads, strict=True)
            ]
        try:
            collect = partial(node.run_collector, str(folder))
            (collector,) = _send(folder, _for_collecting(arrays[0].launcher), [collect], array_ids)
            array_ids.append(collector)
        except Refused as refusal:
            collector = None
            warn(f"If a job is killed, run `bench-runner collect` afterwards: there is no collecting job. {refusal}")
        return _recorded(folder, jobs, collector)


def submit_stages(sweep: Sweep, launcher: SlurmSpec, stages: Sequence[Sequence[JobRequest]]) -> Submission:
    """Submits a whole command's jobs. Each stage waits for the one before it, and the last job has the result."""
    folder = next_submission_folder(sweep)
    jobs: list[SubmittedJob] = []
    with _all_or_none(folder) as array_ids:
        for stage in stages:
            calls = [partial(node.run_command_job, str(folder), request.as_json()) for request in stage]
            ids = _send(folder, launcher, calls, array_ids[-1:])
            array_ids.append(scheduler.array_of(ids[0]))
            jobs += [SubmittedJob(folder, job_id, launcher.model_dump(mode="json"), []) for job_id in ids]
        return _recorded(folder, jobs, None)


def _recorded(folder: Path, jobs: list[SubmittedJob], collector: str | None) -> Submission:
    submission = Submission(folder, scheduler.cluster().name, current_user(), jobs, collector)
    submission.save()
    return submission


def _assignments(store: Store, sweep: Sweep, load: Load) -> list[Assignment]:
    assignments = []
    for task in load.tasks:
        runs = store.run_ids(task.experiment.signature)
        attempts = [run.attempt for run in runs if (run.sweep_id, run.position) == (sweep.id, task.position)]
        assignments.append(
            Assignment(
                position=task.position,
                benchmarks=list(task.benchmarks),
                earlier_attempts=max(attempts, default=0),
                snapshot=task.experiment.config.snapshot,
            )
        )
    return assignments


def _for_collecting(launcher: SlurmSpec) -> SlurmSpec:
    """The collecting job's launcher: one core and no GPU, on the same account and partition."""
    shared = launcher.model_dump(
        include={"kind", "partition", "account", "qos", "exclude", "setup", "python", "srun_args"}
    )
    options = {name: value for name, value in launcher.extra_options.items() if name in _COLLECTOR_OPTIONS}
    minutes = min(_COLLECTOR_MINUTES, launcher.timeout_min or _COLLECTOR_MINUTES)
    return SlurmSpec(**shared, name=launcher.name, timeout_min=minutes, mem_gb=1.5, additional_parameters=options)


@contextmanager
def _all_or_none(folder: Path) -> Iterator[list[str]]:
    """Yields a list for the submitted ids. If anything fails, those jobs are cancelled and the folder is removed."""
    submitted: list[str] = []
    folder.mkdir(parents=True)
    try:
        yield submitted
    except BaseException:
        with suppress(scheduler.NoAnswer):  # A job that is not recorded does nothing in any case.
            scheduler.cancel(submitted)
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _send(folder: Path, launcher: SlurmSpec, calls: Sequence[Callable[[], None]], after: list[str]) -> list[str]:
    """Submits one array, and returns its jobs' ids. Raises Refused."""
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    from bench_runner.run.slurm.batch import Sbatch

    try:
        with redirect_stderr(io.StringIO()):  # submitit prints what its error says too.
            return Sbatch(folder, launcher, after).send(calls)
    except (FailedJobError, FailedSubmissionError, OSError) as error:
        lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines())
        cause = "; ".join(line.rstrip(".") for line in lines if line.strip())
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, cause, re.IGNORECASE)), None)
        raise Refused(f"SLURM refused a job: {cause}. {hint or 'dry_run=true shows its script.'}") from None
