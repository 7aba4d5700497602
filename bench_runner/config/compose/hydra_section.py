"""A config's `hydra` section: the keys that have an effect here, and those that interpolations can read."""

from collections.abc import Iterator
from pathlib import Path

from bench_runner.config.output_dir import STORE_KEYS
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

JOB_NAME = "bench-runner"

# The keys that may be set, each with what it does here.
HYDRA_KEYS = {
    "hydra.mode": "MULTIRUN sweeps without -m",
    "hydra.sweeper.params": "the values to sweep, by key",
    **dict.fromkeys(STORE_KEYS, "the store, as output_dir"),
    "hydra.launcher": "submitit's keys, with hydra/launcher=submitit_slurm",
}
_SUBDIR = "hydra.sweep.subdir"
_ALREADY_SO = {"hydra.job.chdir": False, "hydra.output_subdir": None}
_INSTEAD = {
    "hydra.searchpath": "Name the folder with --config-dir.",
    "hydra.job.chdir": "To run in another folder, set workdir.",
    "hydra.job.name": "To name the sweep, set name.",
    "hydra.job.env_set": "Export the variables, or on SLURM list them in launcher.setup.",
}


def refuse_unused(plain: Tree) -> None:
    """Raises for a key of a config's `hydra` section that bench-runner would ignore."""
    section = plain.get("hydra") or {}
    if not isinstance(section, dict):
        raise no_effect("hydra")
    for key, value in tree.leaves(section, "hydra."):
        if not tree.is_under(key, (*HYDRA_KEYS, _SUBDIR)) and (key, value) not in _ALREADY_SO.items():
            raise no_effect(key)
    mode = section.get("mode")
    if mode not in (None, "RUN", "MULTIRUN"):
        raise UsageError(f"hydra.mode={mode} is not valid. Choose from: RUN, MULTIRUN.")


def no_effect(key: str) -> UsageError:
    """Returns the error for one of Hydra's keys or groups that bench-runner does not take."""
    advice = [text for section, text in _INSTEAD.items() if tree.is_under(key, (section,))]
    reason = f"{key} has no effect here: bench-runner schedules the jobs and keeps the results."
    return UsageError(" ".join([reason, *advice, "--hydra-help lists what Hydra offers here."]))


def warnings_about(plain: Tree) -> Iterator[str]:
    if tree.has(plain, _SUBDIR):
        yield f"{_SUBDIR} has no effect: in the store, an experiment's folder has the name of its signature."


def readable_section(config_name: str, choices: dict[str, str | None]) -> Tree:
    """Returns the part of Hydra's section that `${hydra:...}` can read."""
    return {
        "job": {"name": JOB_NAME, "config_name": config_name},
        "runtime": {"cwd": str(Path.cwd()), "choices": dict(choices)},
    }
