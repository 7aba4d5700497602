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
    """Returns a config with its interpolations resolved. With `keeps_secrets`, references to secrets stay."""
    if not tree.may_hold(plain, "${"):
        return plain
    check_effort(plain, plain)

    def may_keep(key: str) -> bool:
        return keeps_secrets and _may_keep_a_reference(key)

    try:
        return resolved(lambda: OmegaConf.create(plain), may_keep)
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def _may_keep_a_reference(key: str) -> bool:
    """Returns whether a key's value goes to someone else's code or to a shell. Planning needs all other values."""
    section = key.rpartition(".")[0]
    return is_free_form(section) or key == "launcher.setup"


def resolved(create: Callable[[], DictConfig], may_keep: Callable[[str], bool], needs_all: bool = False) -> Tree:
    """Returns the config that `create` makes, as plain values. With `needs_all`, a `???` in it raises.

    An environment variable that may be a secret stays a reference, in the keys that `may_keep`. To find where each
    one ends up, the config is resolved a second time, with a placeholder for each secret.
    """
    real = cast(Tree, OmegaConf.to_container(create(), resolve=True, throw_on_missing=needs_all))
    placeholders = _Placeholders()
    OmegaConf.register_new_resolver("oc.env", placeholders.read_variable, replace=True)
    try:
        masked = OmegaConf.to_container(create(), resolve=True)
    except OmegaConfBaseException:  # A resolver needs the value itself.
        return real
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    if not placeholders.variables:
        return real

    def with_references(key: str, real_value: Any, masked_value: Any) -> Any:
        if isinstance(real_value, dict) and isinstance(masked_value, dict):
            return {
                name: with_references(f"{key}.{name}".lstrip("."), item, masked_value.get(name))
                for name, item in real_value.items()
            }
        if not may_keep(key):
            return real_value
        if placeholders.replace(masked_value, lambda name: os.environ[name]) != real_value:  # A resolver changed it.
            return real_value
        if key == "launcher.setup":
            return placeholders.replace(masked_value, _shell_reference)
        return placeholders.replace(masked_value, reference_to)

    return with_references("", real, masked)


def _shell_reference(name: str) -> str:
    return "${" + name + "}"


class _Placeholders:
    """Random words that stand for the environment variables that may be secrets."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}  # each variable's name, by its placeholder

    def read_variable(self, name: str, *default: Any) -> Any:
        """An `oc.env` resolver that returns a new placeholder for a secret."""
        if name not in os.environ or not may_be_secret(name, os.environ[name]):
            return oc.env(name, *default)
        placeholder = f"hidden{secrets.token_hex(8)}"
        self.variables[placeholder] = name
        return placeholder

    def replace(self, value: Any, text_for: Callable[[str], str]) -> Any:
        """Returns a value with each placeholder in it replaced by `text_for` its variable's name."""
        pattern = re.compile("|".join(self.variables))

        def replacement(match: re.Match[str]) -> str:
            return text_for(self.variables[match[0]])

        return map_text(value, lambda text: pattern.sub(replacement, text))


def check_effort(plain: Tree, wanted: Tree) -> None:
    """Raises if resolving the keys of `wanted` within `plain` would take too many look-ups.

    It follows the references without building any text: ten that each repeat the last ten times are 10 GB.
    """
    pending: list[tuple[str, Any]] = list(wanted.items())
    lookups = 0
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{key}.{name}", item) for name, item in value.items()]
        elif isinstance(value, list):
            pending += [(f"{key}.{index}", item) for index, item in enumerate(value)]
        elif isinstance(value, str):
            for dots, name in _REFERENCE.findall(value):
                target = name.replace("[", ".").replace("]", "")
                if dots:  # It is relative, and each dot goes up one level.
                    parents = key.split(".")[: -len(dots)]
                    target = ".".join([*parents, target])
                pending.append((target, tree.get(plain, target)))
                lookups += 1
        if lookups > MAX_INTERPOLATIONS:
            raise UsageError(
                f"Resolving {key} takes more than the limit of {MAX_INTERPOLATIONS:,} interpolations. "
                "Check whether it refers to itself."
            )
