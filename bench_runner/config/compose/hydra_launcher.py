"""Translates Hydra's `hydra/launcher` and `hydra.launcher` into bench-runner's `launcher`."""

import re
from collections.abc import Iterator
from typing import Any

from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}


def _launcher_for(name: str) -> str:
    if name not in _LAUNCHERS:
        raise UsageError(f"hydra/launcher={name} is not supported. {nearest(name, _LAUNCHERS)}")
    return _LAUNCHERS[name]


def translate_override(line: str) -> str:
    """Returns an override of Hydra's launcher as one of `launcher`, and any other as it is."""
    choice = re.fullmatch(r"\+*hydra/launcher=(.*)", line)
    if choice:
        return f"launcher={_launcher_for(choice[1])}"
    return re.sub(r"^([+~]*)hydra\.launcher\.", r"\1launcher.", line)


def translate_default(entry: Any) -> Any:
    """Returns an entry of a YAML file's `defaults` that chooses Hydra's launcher as one that chooses `launcher`."""
    for key in ("override hydra/launcher", "override /hydra/launcher"):
        if isinstance(entry, dict) and key in entry:
            return {key.replace("hydra/", ""): _launcher_for(entry[key])}
    return entry


def refuse_unused(hydra: Tree) -> None:
    """Raises for a key of a config's `hydra` section that bench-runner would ignore."""
    for key, _ in tree.leaves(hydra):
        if not tree.is_under(key, ("mode", "sweeper.params", "launcher")):
            raise UsageError(
                f"hydra.{key} has no effect here: bench-runner schedules the jobs and keeps the results. "
                "See output_dir, launcher and --config-dir."
            )


def adopt_section(plain: Tree) -> Iterator[str]:
    """Moves a YAML file's `hydra.launcher` section to `launcher`, and yields a warning for what does not apply."""
    section = tree.get(plain, "hydra.launcher")
    if not isinstance(section, dict):
        return
    if tree.get(plain, "launcher.kind") != "slurm":
        yield "hydra.launcher has no effect without launcher=slurm."
        return
    for key, value in section.items():
        if "${hydra." in str(value):  # as in Hydra's defaults
            yield f"hydra.launcher.{key} refers to Hydra's own keys, and has no effect here."
        else:
            tree.merge(plain["launcher"], {key: value})
