"""Resolves `${...}` in a config, with OmegaConf."""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from bench_runner.config.environment import map_text, may_be_secret, reference_to
from bench_runner.config.keys import is_free_form, is_users_key
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_INTERPOLATIONS
from bench_runner.core.tree import Tree

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
# Also the fixed start of a key that is itself interpolated, as `sizes` in ${sizes.${size}}.
_REFERENCE_START = re.compile(
    r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.keys|dict\.values)\s*:\s*['\"]?)?(\.*)([\w.\[\]-]++)(?!\s*:)"
)
_START = re.compile(r"(\\*)\$\{")  # An odd number of backslashes makes it text.
_HYDRA_RESOLVER = re.compile(r"(?<!\\)\$\{\s*hydra\s*:\s*")


def resolve(plain: Tree, keeps_secrets: bool = True, hydra: Tree | None = None) -> Tree:
    """Returns a config with its interpolations resolved. With `keeps_secrets`, references to secrets stay.

    `hydra` is the section that `${hydra:KEY}` and `${hydra.KEY}` read.
    """
    if not tree.may_hold(plain, "${"):
        return plain
    if hydra is not None:
        plain = map_text(plain, lambda text: _HYDRA_RESOLVER.sub("${hydra.", text))
        with_section = resolve(plain | {"hydra": escaped(hydra)}, keeps_secrets)
        del with_section["hydra"]
        return with_section
    check_effort(plain, plain)

    def may_keep(key: str) -> bool:
        return keeps_secrets and _may_keep_a_reference(key)

    try:
        return resolved(lambda: OmegaConf.create(plain), may_keep)
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def escaped(plain: Tree) -> Tree:
    """Returns a copy of a resolved config that `resolve` gives back as it was, although its texts may hold `${`."""
    if not tree.may_hold(plain, "${"):
        return tree.copy(plain)
    return map_text(plain, lambda text: _START.sub(r"\1\1\\${", text))


def _without_escaped(text: str) -> str:
    return _START.sub(lambda match: "" if len(match[1]) % 2 else "${", text)


def _target(key: str, dots: str, name: str) -> str:
    """Returns the dotted key that an interpolation in `key` names."""
    target = name.replace("[", ".").replace("]", "").rstrip(".")
    if not dots:
        return target
    parents = key.split(".")[: -len(dots)]  # Each dot goes up one level.
    return ".".join([*parents, target])


def references_in(key: str, value: Any) -> Iterator[str]:
    """Yields the keys that the interpolations in a key's value refer to."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from references_in(f"{key}.{name}", item)
    elif isinstance(value, str):
        for dots, name in _REFERENCE_START.findall(_without_escaped(value)):
            yield _target(key, dots, name)


def sources_by_key(plain: Tree) -> dict[str, set[str]]:
    """Returns each key that has an interpolation, with all keys that its value comes from, also by way of others."""
    leaves = dict(tree.leaves(plain))
    direct = {}
    for key, value in leaves.items():
        if "${" in str(value):
            targets = set(references_in(key, value))
            direct[key] = {leaf for leaf in leaves for target in targets if tree.overlap(leaf, target)}
    sources = {}
    for key in direct:
        found: set[str] = set()
        pending = [key]
        while pending:
            new = direct.get(pending.pop(), set()) - found
            found |= new
            pending += new
        sources[key] = found
    return sources


def _may_keep_a_reference(key: str) -> bool:
    """Returns whether planning can do without a key's value: it is a helper, or for someone else's code or a shell."""
    section = key.rpartition(".")[0]
    return is_free_form(section) or key == "launcher.setup" or is_users_key(key)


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
            for dots, name in _REFERENCE.findall(_without_escaped(value)):
                target = _target(key, dots, name)
                pending.append((target, tree.get(plain, target)))
                lookups += 1
        if lookups > MAX_INTERPOLATIONS:
            raise UsageError(
                f"Resolving {key} takes more than the limit of {MAX_INTERPOLATIONS:,} interpolations. "
                "Check whether it refers to itself."
            )
