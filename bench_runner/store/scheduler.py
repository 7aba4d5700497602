"""Asks SLURM's own commands about the cluster and its jobs. None of this needs accounting."""

import os
import re
import signal
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from bench_runner.core.errors import BenchError, UsageError

_ENDED = frozenset(
    ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY")
)
_ANSWER_WAIT_S = 60
# These variables would hide jobs, spare them, or change how times are written.
_MISLEADING_VARIABLE = re.compile("(SQUEUE|SINFO|SCANCEL|SACCT)_|SLURM_TIME")
SIGNAL_VARIABLE = "SUBMITIT_PREEMPT_SIGNAL"


class NoAnswer(BenchError):
    """SLURM is not installed here, or its controller does not answer."""


def _ask(*command: str) -> str:
    """Runs one of SLURM's commands, and returns what it printed."""
    environment = {name: value for name, value in os.environ.items() if not _MISLEADING_VARIABLE.match(name)}
    try:
        process = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_WAIT_S,
            start_new_session=True,  # Ctrl-C is not to look like a failure of the scheduler.
        )
    except FileNotFoundError:
        raise NoAnswer(f"{command[0]} is not on the PATH, so this is not a machine of a SLURM cluster.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} got no answer within {_ANSWER_WAIT_S} s.") from None
    if process.returncode:
        messages = process.stderr.strip().splitlines()
        reason = messages[-1] if messages else f"exit code {process.returncode}"
        raise NoAnswer(f"{command[0]} failed: {reason.rstrip('.')}.")
    return process.stdout


@dataclass(frozen=True)
class Cluster:
    """What matters here of a cluster's configuration."""

    name: str
    max_array_tasks: int
    hides_others_jobs: bool


def cluster() -> Cluster:
    return _cluster(os.environ.get("SLURM_CONF"))


@cache
def _cluster(config_file: str | None) -> Cluster:
    """`config_file` only keys the cache. `scontrol` finds it in the environment."""
    settings = dict(re.findall(r"^(\w+)\s*= (.*)$", _ask("scontrol", "show", "config"), re.MULTILINE))
    limits = [settings["MaxArraySize"], *re.findall(r"max_array_tasks=(\d+)", settings.get("SchedulerParameters", ""))]
    return Cluster(
        name=settings["ClusterName"],
        max_array_tasks=max(1, min(map(int, limits))),
        hides_others_jobs="jobs" in settings.get("PrivateData", ""),
    )


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    limit_min: int | None


def partitions() -> list[Partition]:
    by_name = {}
    for line in _ask("sinfo", "--noheader", "--all", "--format=%P|%l").splitlines():
        name, _, limit = line.strip().partition("|")
        by_name[name] = Partition(name.rstrip("*"), is_default=name.endswith("*"), limit_min=minutes(limit))
    return list(by_name.values())


def minutes(limit: str) -> int | None:
    """The minutes of a time limit as SLURM prints it, `[days-][hours:]minutes:seconds`. None if it is infinite."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if not match:
        return None
    days, hours, whole_minutes = map(int, match.groups(default="0"))
    return (days * 24 + hours) * 60 + whole_minutes


@dataclass(frozen=True)
class QueuedJob:
    """A line of `squeue`."""

    state: str
    where: str  # its nodes, or in brackets why it waits
    script: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def queue(user: str) -> dict[str, QueuedJob]:
    """A user's jobs, by id. Those that have ended stay for a few minutes."""
    options = ("--noheader", "--all", "--array", "--states=all", f"--user={user}", "--format=%i|%T|%R|%o")
    jobs = {}
    for line in _ask("squeue", *options).splitlines():
        fields = line.split("|", 3)
        if len(fields) == 4:
            job_id, state, where, script = fields
            jobs[job_id] = QueuedJob(state, where, script)
    return jobs


def array_of(job_id: str) -> str:
    """The id of the whole array. A single job's is its own."""
    return job_id.partition("_")[0]


def past_states(job_ids: Iterable[str]) -> dict[str, str]:
    """How jobs ended, as far as the cluster keeps accounts."""
    arrays = ",".join(set(map(array_of, job_ids)))
    try:
        lines = _ask("sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State", "-j", arrays)
    except NoAnswer:
        return {}
    return dict(re.findall(r"^([\d_]+)\|(\w+)", lines, re.MULTILINE))


def details(job_id: str) -> dict[str, str]:
    """The fields of `scontrol show job`. If a name occurs twice, its first value counts."""
    pairs = re.findall(r"(?:^|\s)(\w+)=(\S*)", _ask("scontrol", "show", "job", job_id))
    return dict(reversed(pairs))


def cancel(job_ids: Iterable[str]) -> None:
    job_ids = list(job_ids)
    if job_ids:
        _ask("scancel", *job_ids)


def requeue(job_id: str) -> None:
    _ask("scontrol", "requeue", job_id)


def warning_signal() -> signal.Signals:
    """The signal that SLURM is to send before the time limit. Some sites use submitit's default otherwise."""
    name = os.environ.get(SIGNAL_VARIABLE, "USR2")
    if f"SIG{name}" not in signal.Signals.__members__ or name in ("KILL", "STOP"):
        raise UsageError(f"{SIGNAL_VARIABLE}={name} is no signal that a job can catch. Unset it, or use USR1.")
    return signal.Signals[f"SIG{name}"]


def current_job_id() -> str | None:
    """The job that this process is part of, as squeue names it."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def job_memory_bytes() -> int | None:
    """The host memory of the job that this process is part of."""
    mib_per_core = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or mib_per_core * cores
    return mib * 2**20 or None
