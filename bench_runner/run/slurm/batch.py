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
_OF_AN_ALLOCATION = ("TMPDIR", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")
_OF_THE_SITE = re.compile("SLURM_(CONF|CONF_SERVER|JWT)$|SBATCH_")


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # submitit would insist on srun here, which only the nodes need.


class Sbatch:
    def __init__(self, folder: Path, launcher: SlurmSpec, after: Sequence[str] = ()) -> None:
        """The jobs start once those of `after` have ended, in whatever way."""
        assert launcher.timeout_min is not None
        self._folder, self._launcher, self._python = folder, launcher, launcher.python or _this_python()
        options: dict[str, Any] = {name.replace("_", "-"): getattr(launcher, name) for name in _PASSED_ON}
        options |= {"job-name": launcher.name, "time": launcher.timeout_min, "nodes": launcher.nodes or 1}
        options |= {"ntasks-per-node": 1, "mem": launcher.mem_gb and f"{math.ceil(launcher.mem_gb * 1024)}M"}
        options = {name: value for name, value in options.items() if value} | launcher.extra_options
        options["requeue" if launcher.max_num_timeout else "no-requeue"] = True
        warning = scheduler.warning_signal().name.removeprefix("SIG")
        options["signal"] = f"{warning}@{min(launcher.signal_delay_s, 15 * launcher.timeout_min)}"
        if after:
            own = f"afterany:{':'.join(after)}"
            options["dependency"] = f"{options['dependency']},{own}" if "dependency" in options else own
        self._options = options
        # The job inherits none of submitit's variables.
        exports = [f"export {scheduler.SIGNAL_VARIABLE}={warning}"] if scheduler.SIGNAL_VARIABLE in os.environ else []
        self._setup = [*exports, *launcher.setup]
        # From SLURM 22.05 to 23.02, srun does not inherit the job's cores.
        cores = launcher.cpus_per_task or options.get("cpus-per-task")
        self._srun_args = ["--export=ALL", *([f"--cpus-per-task={cores}"] if cores else []), *launcher.srun_args]

    def outline(self, jobs: int) -> str:
        """The script that submitit will write, less where the logs go and its own entry point."""
        array = {"array": f"0-{jobs - 1}%{min(jobs, self._launcher.array_parallelism)}"} if jobs > 1 else {}
        flags = [
            f"#SBATCH --{name}" + ("" if value is True else f"={shlex.quote(str(value))}")
            for name, value in sorted((self._options | array).items())
        ]
        return "\n".join(
            ["#!/bin/bash", *flags, *self._setup, f"srun {shlex.join(self._srun_args)} {self._python} ..."]
        )

    def send(self, calls: Sequence[Callable[[], Any]]) -> list[str]:
        """One job for each call, as one array. Returns their ids."""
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


def _this_python() -> str:
    """With -P, or a random.py in the user's folder would be imported. A checkout need not be installed."""
    top = Path(bench_runner.__file__).parents[1]
    is_found_by_folder = top == Path.cwd() and str(top) not in sys.path[1:]
    return shlex.join([*(["env", f"PYTHONPATH={top}"] if is_found_by_folder else []), sys.executable, "-P"])


@contextmanager
def _environment_for(options: Sequence[str]) -> Iterator[None]:
    """Hides what belongs to an allocation that this command runs in, and what would outrank the script."""
    outranking = {"SBATCH_" + _VARIABLES.get(option, option.upper().replace("-", "_")) for option in options}
    hidden = {*_NEVER_INHERITED, *outranking, *(_OF_AN_ALLOCATION if "SLURM_JOB_ID" in os.environ else ())}
    kept = {name: value for name, value in os.environ.items() if _OF_THE_SITE.match(name) and name not in hidden}
    with submitit.helpers.clean_env(tuple(hidden)):
        os.environ.update(kept)
        yield
