"""Translates Hydra's `hydra/launcher` and `hydra.launcher` into bench-runner's `launcher`."""

import re
from collections.abc import Iterator
from typing import Any

from bench_runner.config.compose.hydra_section import no_effect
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
    """Returns an entry of a YAML file's `defaults` that chooses Hydra's launcher as one that chooses `launcher`.

    Raises UsageError for another of Hydra's groups.
    """
    for key in ("override hydra/launcher", "override /hydra/launcher"):
        if isinstance(entry, dict) and key in entry:
            return {key.replace("hydra/", ""): _launcher_for(entry[key])}
    other_group = re.search(r"[' /](hydra/\w+)'", repr(entry))
    if other_group:
        raise no_effect(other_group[1])
    return entry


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
