"""Reads the launcher settings that Hydra's users know as ours."""

import re
from typing import Any

from bench_runner import tree
from bench_runner.errors import UsageError, nearest
from bench_runner.tree import Tree

_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}


def _ours(name: str) -> str:
    if name not in _LAUNCHERS:
        raise UsageError(f"hydra/launcher={name} is not supported. {nearest(name, _LAUNCHERS)}")
    return _LAUNCHERS[name]


def translate_override(line: str) -> str:
    if choice := re.fullmatch(r"\+*hydra/launcher=(.*)", line):
        return f"launcher={_ours(choice[1])}"
    return re.sub(r"^([+~]*)hydra\.launcher\.", r"\1launcher.", line)


def translate_default(entry: Any) -> Any:
    """One entry of a YAML file's `defaults`."""
    for key in ("override hydra/launcher", "override /hydra/launcher"):
        if isinstance(entry, dict) and key in entry:
            return {key.replace("hydra/", ""): _ours(entry[key])}
    return entry


def adopt_section(plain: Tree) -> None:
    """Moves a YAML file's `hydra.launcher` section to `launcher`. Hydra's defaults hold interpolations of its own."""
    section = tree.get(plain, "hydra.launcher")
    if isinstance(section, dict) and tree.get(plain, "launcher.kind") == "slurm":
        tree.merge(plain["launcher"], {key: value for key, value in section.items() if "${hydra." not in str(value)})
