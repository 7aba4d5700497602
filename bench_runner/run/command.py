"""Sends a whole command, such as `fit`, to a job, and reads the result that the job stored.

A feature describes its work as a `JobRequest`. On the node, `cli/job.py` hands it to the command of that name.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from bench_runner.config.experiment import Experiment
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.run.command_job import USAGE_EXIT_CODE, JobRequest, result_path
from bench_runner.run.launcher import launcher_for
from bench_runner.run.listener import Listener
from bench_runner.run.slurm.follow import until_ended
from bench_runner.run.sweep import Outcome, new_sweep
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity


def submit_command(
    store: Store,
    experiments: Sequence[Experiment],
    command_line: str,
    listener: Listener,
    request_for: Callable[[list[Experiment]], JobRequest],
) -> Outcome:
    """Submits a command as one job. An empty sweep stands for it, so that `status`, `logs` and `cancel` find it.

    `request_for` takes the experiments as the job is to run them: from a snapshot of the user's code.
    """
    config = experiments[0].config
    launcher = launcher_for(config.launcher, store, listener)
    request = request_for(launcher.prepare_command(experiments))
    with new_sweep(store, [], config.name, command_line) as sweep:
        return Outcome(sweep, submission=launcher.submit_stages(sweep, [[request]]))


def wait_for_jobs(outcome: Outcome) -> None:
    """Returns once all jobs of a submitted command have ended. Ctrl-C leaves them running."""
    for _ in until_ended(outcome.sweep, Activity.of(outcome.sweep), lambda states: None):
        pass


def wait_for_result(outcome: Outcome) -> Any:
    """Returns what the command's job gave to `CommandJob.save_result`, or raises the error that it ended with."""
    assert outcome.submission is not None
    wait_for_jobs(outcome)
    path = result_path(outcome.submission.folder)
    if path.exists():
        return json.loads(path.read_text("utf-8"))
    sweep_id = outcome.sweep.id
    ending = outcome.submission.jobs[-1].ending
    if ending is None or ending.reason is None:
        raise BenchError(f"The job of sweep {sweep_id} ended without an answer. See: bench-runner logs {sweep_id}")
    if ending.code == USAGE_EXIT_CODE:
        raise UsageError(ending.reason)
    raise BenchError(f"The job of sweep {sweep_id} failed: {ending.reason} See: bench-runner logs {sweep_id}")
