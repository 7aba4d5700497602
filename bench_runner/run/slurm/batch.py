"""Turns a launcher's settings into a batch script, and hands it to sbatch through submitit."""

import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit

import bench_runner
from bench_runner.run.slurm.spec import SlurmSpec
from bench_runner.store import scheduler

_PASSED_ON = (
    *("partition", "constraint", "account", "qos", "comment", "nodelist", "exclude", "exclusive", "gres"),
    *("gpus_per_node", "gpus_per_task", "cpus_per_task", "cpus_per_gpu", "mem_per_cpu", "mem_per_gpu"),
)
# An SBATCH_ variable outranks the script. Most are named after their option, and these are not.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX", "requeue": "NO_REQUEUE"}
_NEVER_INHERITED = ("SBATCH_WAIT", "SBATCH_CLUSTERS", "SBATCH_ERROR", "SBATCH_ARRAY_INX", "CUDA_VISIBLE_DEVICES")
_ALLOCATION_VARIABLES = ("TMPDIR", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")
_SITE_VARIABLES = re.compile("SLURM_(CONF|CONF_SERVER|JWT)$|SBATCH_")


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # submitit would insist on srun here, which only the nodes need.


class Sbatch:
    """One call of sbatch: its options, its script, and the jobs that it submits."""

    def __init__(self, folder: Path, launcher: SlurmSpec, after: Sequence[str] = ()) -> None:
        """The jobs start once those of `after` have ended, in whatever way."""
        self._folder = folder
        self._launcher = launcher
        self._python = launcher.python or _this_python()
        warning_signal = scheduler.warning_signal().name.removeprefix("SIG")
        self._options = _sbatch_options(launcher, warning_signal, after)
        self._setup = list(launcher.setup)
        if scheduler.SIGNAL_VARIABLE in os.environ:  # The job inherits none of submitit's variables.
            self._setup.insert(0, f"export {scheduler.SIGNAL_VARIABLE}={warning_signal}")
        self._srun_args = ["--export=ALL"]
        cores = launcher.cpus_per_task or self._options.get("cpus-per-task")
        if cores:  # From SLURM 22.05 to 23.02, srun does not inherit the job's cores.
            self._srun_args.append(f"--cpus-per-task={cores}")
        self._srun_args += launcher.srun_args

    def outline(self, jobs: int) -> str:
        """The script that submitit will write, less where the logs go and its own entry point."""
        options = dict(self._options)
        if jobs > 1:
            options["array"] = f"0-{jobs - 1}%{min(jobs, self._launcher.array_parallelism)}"
        lines = ["#!/bin/bash"]
        for name, value in sorted(options.items()):
            if value is True:
                lines.append(f"#SBATCH --{name}")
            else:
                lines.append(f"#SBATCH --{name}={shlex.quote(str(value))}")
        return "\n".join([*lines, *self._setup, f"srun {shlex.join(self._srun_args)} {self._python} ..."])

    def send(self, calls: Sequence[Callable[[], Any]]) -> list[str]:
        """Submits a job for each call, as one array, and returns their ids."""
        executor = _Executor(self._folder, python=self._python)
        executor.update_parameters(
            time=self._launcher.timeout_min,
            array_parallelism=self._launcher.array_parallelism,
            setup=self._setup or None,
            srun_args=self._srun_args,
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters={name.replace("-", "_"): value for name, value in self._options.items()},
        )
        with _environment_for([*self._options, "output", "open-mode"]):
            return [job.job_id for job in executor.submit_array(list(calls))]


def _sbatch_options(launcher: SlurmSpec, warning_signal: str, after: Sequence[str]) -> dict[str, Any]:
    """The value of each option by its long name. True stands for a flag."""
    assert launcher.timeout_min is not None
    options: dict[str, Any] = {name.replace("_", "-"): getattr(launcher, name) for name in _PASSED_ON}
    options |= {"job-name": launcher.name, "time": launcher.timeout_min, "nodes": launcher.nodes or 1}
    options["ntasks-per-node"] = 1
    if launcher.mem_gb:
        options["mem"] = f"{math.ceil(launcher.mem_gb * 1024)}M"
    options = {name: value for name, value in options.items() if value} | launcher.extra_options
    options["requeue" if launcher.max_num_timeout else "no-requeue"] = True
    quarter_of_limit_s = 15 * launcher.timeout_min
    options["signal"] = f"{warning_signal}@{min(launcher.signal_delay_s, quarter_of_limit_s)}"
    if after:
        dependency = f"afterany:{':'.join(after)}"
        if "dependency" in options:
            dependency = f"{options['dependency']},{dependency}"
        options["dependency"] = dependency
    return options


def _this_python() -> str:
    """The shell command that starts this Python with this bench-runner, which need not be installed."""
    words = [sys.executable, "-P"]  # Without -P, a random.py in the user's folder would be imported.
    top = Path(bench_runner.__file__).parents[1]
    if top == Path.cwd() and str(top) not in sys.path[1:]:
        words = ["env", f"PYTHONPATH={top}", *words]
    return shlex.join(words)


@contextmanager
def _environment_for(options: Sequence[str]) -> Iterator[None]:
    """Hides what belongs to an allocation that this command runs in, and what would outrank the script."""
    outranking = {"SBATCH_" + _VARIABLES.get(option, option.upper().replace("-", "_")) for option in options}
    hidden = {*_NEVER_INHERITED, *outranking}
    if "SLURM_JOB_ID" in os.environ:
        hidden.update(_ALLOCATION_VARIABLES)
    of_site = {name: value for name, value in os.environ.items() if _SITE_VARIABLES.match(name) and name not in hidden}
    with submitit.helpers.clean_env(tuple(hidden)):
        os.environ.update(of_site)
        yield
