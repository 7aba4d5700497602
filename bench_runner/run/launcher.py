"""What every launcher does. A launcher's spec names a subclass of `Launcher`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bench_runner.config.experiment import Experiment
from bench_runner.config.registry import LAUNCHERS
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.run.command_job import JobRequest
from bench_runner.run.listener import Listener
from bench_runner.run.spec import LauncherSpec
from bench_runner.store.store import Store
from bench_runner.store.submission import Submission
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task


class Refused(UsageError):
    """No job was started, and none is left in a queue."""


@dataclass(frozen=True)
class PlannedJob:
    """A job that a dry run would have started."""

    name: str
    place: dict[str, str]  # such as its partition
    experiments: int
    estimate_s: float
    limit_s: float
    gpus: int


@dataclass(frozen=True)
class Preview:
    """What a dry run would have started."""

    jobs: list[PlannedJob]
    scripts: dict[str, str]  # by what they start


class Launcher(ABC):
    """Decides where a sweep's tasks run, and starts them there."""

    def __init__(self, store: Store, listener: Listener) -> None:
        self.store = store
        self.listener = listener

    @contextmanager
    def prepared(self, tasks: Sequence[Task]) -> Iterator[Sequence[Task]]:
        """Yields the tasks as they are to run. It comes before the sweep exists, so a UsageError leaves no trace."""
        yield tasks

    @abstractmethod
    def run(self, sweep: Sweep, tasks: Sequence[Task], earlier: Sequence[Row]) -> Submission | None:
        """Has `run_job` called on all tasks, and tells the listener. `earlier` are the sweep's rows so far.

        It returns once the jobs have ended, and ends them on KeyboardInterrupt. Only SLURM's return a submission
        instead, and go on without this command.
        """

    def preview(self, tasks: Sequence[Task]) -> Preview | None:
        """The jobs that a dry run shows, if this launcher has any."""
        return None

    def prepare_command(self, experiments: Sequence[Experiment]) -> list[Experiment]:
        """Returns the experiments as the jobs of a whole command, such as `tune`, are to run them."""
        kind = experiments[0].config.launcher.kind
        raise UsageError(f"launcher={kind} runs only sweeps. Use launcher=local or launcher=slurm.")

    def submit_stages(self, sweep: Sweep, stages: Sequence[Sequence[JobRequest]]) -> Submission:
        """Submits a command's jobs, after `prepare_command`.

        Each stage's jobs run side by side. The last stage is one job, which does whatever the others have left undone.
        """
        raise NotImplementedError


def launcher_for(spec: LauncherSpec, store: Store, listener: Listener) -> Launcher:
    launcher: Launcher = LAUNCHERS.implementation(spec.kind)(store, listener)
    return launcher
