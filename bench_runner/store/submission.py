"""What a sweep has handed to SLURM, and which of that is still to come."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench_runner.core.atomic import CannotWrite
from bench_runner.core.tree import Tree
from bench_runner.store import scheduler
from bench_runner.store.json_files import DamagedFile, names_in, read_json, write_json
from bench_runner.store.sweep import Sweep, current_user


class Assignment(NamedTuple):
    """The benchmarks that a job is to run at one position of the plan."""

    position: int
    benchmarks: list[str]
    earlier_attempts: int  # Only a later attempt counts as this job's, since it may be retrying these.
    snapshot: str | None


@dataclass(frozen=True)
class Ending:
    """The exit code and the reason that a job wrote as it ended. A job that was killed has written none."""

    code: int
    reason: str | None = None


@dataclass(frozen=True)
class SubmittedJob:
    """A SLURM job, or one task of an array, with its work."""

    folder: Path
    id: str
    launcher: Tree
    assignments: list[Assignment]  # none in a job that runs a whole command, such as `tune`

    @property
    def log(self) -> Path:
        return self.folder / f"{self.id}_0_log.out"

    @property
    def ending(self) -> Ending | None:
        try:
            content = read_json(self._ending_path, ("code", "reason"))
        except DamagedFile:
            return None
        return Ending(content["code"], content["reason"])

    def end(self, ending: Ending) -> None:
        with suppress(CannotWrite):  # The queue says that it has ended, too.
            write_json(self._ending_path, vars(ending))

    @property
    def _ending_path(self) -> Path:
        return self.folder / f"{self.id}.end.json"


@dataclass(frozen=True)
class JobState:
    """A job as SLURM saw it at one moment."""

    job: SubmittedJob
    is_live: bool
    state: str | None = None  # SLURM's word for it
    where: str | None = None  # its nodes, or why it waits
    doubt: str | None = None  # why SLURM could not be asked, so that it only counts as live


@dataclass(frozen=True)
class Submission:
    """The jobs of one command. They start work only once this is saved, so none can run unrecorded."""

    folder: Path
    cluster: str
    owner: str
    jobs: list[SubmittedJob]
    collector: str | None  # the job that rebuilds the parquet files after the others

    @property
    def output(self) -> Path:
        """The file with the standard output of a job that runs a whole command."""
        return self.folder / "output.txt"

    @property
    def messages(self) -> Path:
        """The file with that command's progress."""
        return self.folder / "messages.txt"

    @staticmethod
    def is_in(folder: Path) -> bool:
        return "submission.json" in names_in(folder)  # NFS remembers a failed look-up for longer than a listing.

    def save(self) -> None:
        jobs = [{"id": job.id, "launcher": job.launcher, "assignments": job.assignments} for job in self.jobs]
        content = {"cluster": self.cluster, "owner": self.owner, "jobs": jobs, "collector": self.collector}
        write_json(self.folder / "submission.json", content)

    @classmethod
    def load(cls, folder: Path) -> "Submission":
        path = folder / "submission.json"
        content = read_json(path, ("cluster", "owner", "jobs", "collector"))
        try:
            jobs = [
                SubmittedJob(folder, job["id"], job["launcher"], [Assignment(*fields) for fields in job["assignments"]])
                for job in content["jobs"]
            ]
        except (KeyError, TypeError):
            raise DamagedFile(path, "is damaged: its jobs have the wrong form") from None
        return cls(folder, content["cluster"], content["owner"], jobs, content["collector"])

    def states(self) -> list[JobState]:
        """Each job's state. SLURM is asked once, and not at all about jobs that are known to have ended."""
        states = {job.id: JobState(job, is_live=False) for job in self.jobs}
        all_ended = self.folder / "ended"
        if all_ended.exists():
            return list(states.values())
        without_ending = [job for job in self.jobs if job.ending is None]
        if not without_ending:
            return list(states.values())
        try:
            states |= self._ask_about(without_ending)
        except scheduler.NoAnswer as error:
            states |= {job.id: JobState(job, is_live=True, doubt=str(error)) for job in without_ending}
        if not any(state.is_live for state in states.values()):
            with suppress(OSError):
                all_ended.touch()
        return list(states.values())

    def _ask_about(self, jobs: list[SubmittedJob]) -> dict[str, JobState]:
        """The states of those jobs that are in the queue. Raises `NoAnswer` if a missing one may still be live."""
        queue = self.queue()
        if any(job.id not in queue for job in jobs):
            cluster = scheduler.cluster()
            if cluster.name != self.cluster:
                raise scheduler.NoAnswer(f"Its jobs are on the cluster {self.cluster}, and this is {cluster.name}.")
            if cluster.hides_others_jobs and self.owner != current_user():
                raise scheduler.NoAnswer(f"This cluster shows the jobs of {self.owner} to nobody else.")
        states = {}
        for job in jobs:
            if job.id in queue:
                queued = queue[job.id]
                states[job.id] = JobState(job, is_live=not queued.has_ended, state=queued.state, where=queued.where)
        return states

    def queue(self) -> dict[str, scheduler.QueuedJob]:
        """This submission's jobs in the queue. They are known by their script too, since a cluster reuses its ids."""
        folder = Path(*self.folder.parts[-3:])  # SWEEP/slurm/NUMBER
        return {job_id: job for job_id, job in scheduler.queue(self.owner).items() if f"{folder}/" in job.script}


def _submission_numbers(sweep: Sweep) -> list[int]:
    return sorted(int(name) for name in names_in(sweep.folder / "slurm") if name.isdecimal())


def next_submission_folder(sweep: Sweep) -> Path:
    return sweep.folder / "slurm" / str(max(_submission_numbers(sweep), default=0) + 1)


def submissions_of(sweep: Sweep) -> list[Submission]:
    """A sweep's submissions, oldest first."""
    folders = (sweep.folder / "slurm" / str(number) for number in _submission_numbers(sweep))
    return [Submission.load(folder) for folder in folders if Submission.is_in(folder)]


@dataclass(frozen=True)
class Activity:
    """Who is working on a sweep. Take it before reading records, or a job's last one could be missed."""

    is_claimed: bool
    jobs: list[JobState]

    @classmethod
    def of(cls, sweep: Sweep) -> "Activity":
        is_claimed = sweep.live_claim() is not None  # first, since a command submits while it holds its claim
        return cls(is_claimed, [state for submission in submissions_of(sweep) for state in submission.states()])

    @property
    def live_jobs(self) -> list[JobState]:
        return [state for state in self.jobs if state.is_live]

    @property
    def is_live(self) -> bool:
        return self.is_claimed or bool(self.live_jobs)

    @property
    def holds_every_position(self) -> bool:
        """True while a command runs the sweep, be that in a job."""
        return self.is_claimed or any(not state.job.assignments for state in self.live_jobs)

    @property
    def queued_positions(self) -> set[int]:
        return {assignment.position for state in self.live_jobs for assignment in state.job.assignments}
