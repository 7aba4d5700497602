"""Resolves `${...}` in a config, with OmegaConf."""

import re
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench_runner import tree
from bench_runner.errors import UsageError
from bench_runner.limits import MAX_INTERPOLATIONS
from bench_runner.tree import Tree

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")


def resolve(plain: Tree) -> Tree:
    if not tree.may_hold(plain, "${"):
        return plain
    check_effort(plain, plain)
    try:
        return cast(Tree, OmegaConf.to_container(OmegaConf.create(plain), resolve=True))
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def check_effort(plain: Tree, wanted: Tree) -> None:
    """Follows the references without building any text: ten that each repeat the last ten times are 10 GB."""
    pending: list[tuple[str, Any]] = list(wanted.items())
    lookups = 0
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{key}.{name}", item) for name, item in items]
        elif isinstance(value, str):
            for dots, name in _REFERENCE.findall(value):
                parents = key.split(".")[: -len(dots)] if dots else []
                target = ".".join([*parents, name.replace("[", ".").replace("]", "")])
                pending.append((target, tree.get(plain, target)))
                lookups += 1
        if lookups > MAX_INTERPOLATIONS:
            raise UsageError(
                f"Resolving {key} takes more than the limit of {MAX_INTERPOLATIONS:,} interpolations. "
                "Check whether it refers to itself."
            )
