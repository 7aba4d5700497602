"""SLURM as a launcher: its jobs run from a snapshot of the user's code, and go on without the command."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from bench_runner.config.experiment import Experiment
from bench_runner.core.atomic import refusing_unwritable
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.run.command_job import JobRequest
from bench_runner.run.launcher import Launcher, PlannedJob, Preview
from bench_runner.run.slurm import submit
from bench_runner.run.slurm.packing import known_partitions, pack, settled_launcher
from bench_runner.store.snapshots.taking import Snapshots
from bench_runner.store.submission import Submission
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import Task


class SlurmLauncher(Launcher):
    """Packs a sweep into array jobs, or sends a whole command to jobs of its own."""

    @contextmanager
    def prepared(self, tasks: Sequence[Task]) -> Iterator[Sequence[Task]]:
        frozen = self._frozen([task.experiment for task in tasks])
        tasks = [replace(task, experiment=experiment) for task, experiment in zip(tasks, frozen, strict=True)]
        self._arrays = pack(self.store, tasks, self.listener.note)
        yield tasks

    def run(self, sweep: Sweep, tasks: Sequence[Task], earlier: Sequence[Row]) -> Submission:
        return submit.submit_sweep(self.store, sweep, self._arrays, self.listener.note)

    def preview(self, tasks: Sequence[Task]) -> Preview:
        from bench_runner.run.slurm.batch import Sbatch

        arrays = pack(self.store, tasks, lambda text: self.listener.note(f"warning: {text}"))
        folder = self.store.sweeps_dir / "SWEEP" / "slurm" / "1"
        jobs: list[PlannedJob] = []
        scripts = {}
        for number, array in enumerate(arrays, 1):
            spec = array.launcher
            place = {"partition": spec.partition or "", "constraint": spec.constraint or ""}
            jobs += [
                PlannedJob(
                    name=f"{number}_{index}",
                    place=place,
                    experiments=len(load.tasks),
                    estimate_s=load.estimate_s,
                    limit_s=60 * (spec.timeout_min or 0),
                    gpus=spec.gpus * (spec.nodes or 1),
                )
                for index, load in enumerate(array.loads)
            ]
            if number == 1 or spec != arrays[number - 2].launcher:
                scripts[f"array {number}"] = Sbatch(folder, spec).outline(len(array.loads))
        return Preview(jobs, scripts)

    def prepare_command(self, experiments: Sequence[Experiment]) -> list[Experiment]:
        frozen = self._frozen(experiments)
        self._settled = settled_launcher([experiment.config for experiment in frozen], known_partitions())
        if self._settled.nodes != 1:
            raise UsageError("This command runs on one node. Lower world_size, or ask for more GPUs on each.")
        return frozen

    def submit_stages(self, sweep: Sweep, stages: Sequence[Sequence[JobRequest]]) -> Submission:
        return submit.submit_stages(sweep, self._settled, stages)

    def _frozen(self, experiments: Sequence[Experiment]) -> list[Experiment]:
        """The experiments as they run from a snapshot of today's code."""
        submit.check_cluster(self.store)
        with refusing_unwritable():
            return Snapshots(self.store, self.listener.note).frozen(experiments)
