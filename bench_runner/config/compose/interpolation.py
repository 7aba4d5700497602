"""Resolves `${...}` in a config, with OmegaConf."""

import os
import re
import secrets
from collections.abc import Callable
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from bench_runner.config.environment import map_text, may_be_secret, reference_to
from bench_runner.config.keys import is_free_form
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_INTERPOLATIONS
from bench_runner.core.tree import Tree

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")


def resolve(plain: Tree, keeps_secrets: bool = True) -> Tree:
    if not tree.may_hold(plain, "${"):
        return plain
    check_effort(plain, plain)
    try:
        return resolved(lambda: OmegaConf.create(plain), lambda key: keeps_secrets and _may_keep_a_reference(key))
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def _may_keep_a_reference(key: str) -> bool:
    """Where the value goes to someone else's code or to a shell. Our own keys are needed for planning."""
    return is_free_form(key.rpartition(".")[0]) or key == "launcher.setup"


def resolved(create: Callable[[], DictConfig], may_keep: Callable[[str], bool], needs_all: bool = False) -> Tree:
    """As plain values. An environment variable that may be a secret stays a reference, in the keys that `may_keep`."""
    real = cast(Tree, OmegaConf.to_container(create(), resolve=True, throw_on_missing=needs_all))
    hidden: dict[str, str] = {}

    def hiding(name: str, *default: Any) -> Any:
        if name not in os.environ or not may_be_secret(name, os.environ[name]):
            return oc.env(name, *default)
        hidden[mark := f"hidden{secrets.token_hex(8)}"] = name
        return mark

    def spelled(value: Any, spell: Callable[[str], str]) -> Any:
        pattern = re.compile("|".join(hidden))
        return map_text(value, lambda text: pattern.sub(lambda match: spell(hidden[match[0]]), text))

    OmegaConf.register_new_resolver("oc.env", hiding, replace=True)
    try:
        marked = cast(Tree, OmegaConf.to_container(create(), resolve=True))
    except OmegaConfBaseException:  # A resolver needs the value itself.
        return real
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)

    def merged(key: str, own: Any, twin: Any) -> Any:
        if isinstance(own, dict) and isinstance(twin, dict):
            return {name: merged(f"{key}.{name}".lstrip("."), item, twin.get(name)) for name, item in own.items()}
        if not may_keep(key) or spelled(twin, os.environ.__getitem__) != own:  # A resolver changed it.
            return own
        return spelled(twin, "${{{}}}".format if key == "launcher.setup" else reference_to)

    return merged("", real, marked) if hidden else real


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
