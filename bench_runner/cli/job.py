"""The entry of every job that runs a whole command. What it prints is relayed to whoever follows the job."""

import importlib
import sys

from bench_runner.report.progress import Progress
from bench_runner.run.command_job import CommandJob


def run(job: CommandJob) -> int:
    """Has the command that the request names serve it, and returns the exit code."""
    command = importlib.import_module(f"bench_runner.cli.{job.request.command}")
    code: int = command.serve(job, Progress(sys.stderr, job.store))
    return code
