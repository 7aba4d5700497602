"""Finds the keys that have a role. A section's name stands for all of its keys.

A key's role depends on the plug-in that defines it: `model.config` is hashed for one source, and not for another.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from bench_runner.config.config import Config
from bench_runner.config.registry import REGISTRIES
from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import Section
from bench_runner.config.variants import with_its_original
from bench_runner.core import tree
from bench_runner.core.targets import is_saved_file, names_code
from bench_runner.core.tree import Tree

Fields = dict[str, FieldInfo]  # by dotted key


def sections_of(annotation: Any) -> list[type[Section]]:
    """The sections that a field can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    if get_origin(annotation) in (dict, list):
        return []
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return [section for part in parts for section in sections_of(part)]


def _fields_of(section: type[Section], prefix: str) -> Fields:
    found = {}
    for name, info in section.model_fields.items():
        found[prefix + name] = info
        for inner in sections_of(info.annotation):
            found |= _fields_of(inner, f"{prefix}{name}.")
    return found


class Keys:
    def __init__(self, chosen: Iterable[tuple[str, str]]) -> None:
        """`chosen` has the section and the name of each plug-in whose keys count."""
        self._fields = list(_fields_of(Config, "").items())
        for section, name in chosen:
            registry = REGISTRIES[section]
            prefix = f"{section}." if registry.tag else f"{section}.{name}."
            self._fields += [] if registry.tag else [(prefix[:-1], FieldInfo())]
            self._fields += _fields_of(registry.spec_or_base(name), prefix).items()
        self.all = tuple(dict(self._fields))
        self.having = cache(self._having)

    def _having(self, role: Role) -> tuple[str, ...]:
        marked = (
            key for key, info in self._fields for mark in info.metadata if isinstance(mark, Role) and role in mark
        )
        return tuple(dict.fromkeys(marked))

    @cached_property
    def derived(self) -> dict[str, tuple[str, ...]]:
        """What planning fills in, and the keys that it is filled in from."""
        return {
            key: tuple(f"{key.rpartition('.')[0]}.{name}".rstrip(".") for name in mark.keys)
            for key, info in self._fields
            for mark in info.metadata
            if isinstance(mark, DerivedFrom)
        }


_keys = cache(Keys)


def _chosen(plain: Tree) -> tuple[tuple[str, str], ...]:
    chosen = []
    for section, registry in REGISTRIES.items():
        if not isinstance(own := plain.get(section), dict):
            continue
        if registry.tag:
            chosen.append((section, str(own.get(registry.tag))))
        else:
            chosen += [(section, str(name)) for name, options in own.items() if options is not None]
    return tuple(chosen)


def keys_of(plain: Tree) -> Keys:
    """Those of the plug-ins that one config names."""
    return _keys(_chosen(plain))


def require_plugins(plain: Tree) -> None:
    """Raises UsageError if one that it names is missing or broken."""
    for section, name in (chosen for own in with_its_original(plain) for chosen in _chosen(own)):
        REGISTRIES[section].spec(name)


@cache
def own_keys() -> Keys:
    """Those of all our own plug-ins."""
    return Keys((section, name) for section, registry in REGISTRIES.items() for name in registry.own)


def keys_around(key: str) -> Keys:
    """For a key that is typed, before its plug-in is known. Others' are imported only if none of ours has the key."""
    section, _, rest = key.partition(".")
    registry, parts = REGISTRIES.get(section), key.split(".")
    if not (registry and rest) or ".".join(parts[:2]) in own_keys().all:
        return own_keys()
    return _keys(tuple((section, name) for name in (registry.names() if registry.tag else parts[1:2])))


def has_role(key: str, role: Role) -> bool:
    return key in keys_around(key).having(role)


def is_free_form(key: str) -> bool:
    return tree.is_under(key, keys_around(key).having(Role.FREE_FORM))


def values_having(plain: Tree, role: Role) -> dict[str, Any]:
    """Those that are set, by key."""
    return {key: value for key in keys_of(plain).having(role) if (value := tree.get(plain, key))}


def files_by_content(plain: Tree) -> dict[str, str]:
    """By key. Of the keys that take a function or a file, only those that have a file."""
    named = values_having(plain, Role.CONTENT)
    return {
        key: one for key, one in named.items() if key not in keys_of(plain).having(Role.FUNCTION) or is_saved_file(one)
    }


def runs_code(plain: Tree) -> list[str]:
    """The keys of this config that make a worker run code from outside the installed model sources."""
    named = [key for key, target in values_having(plain, Role.FUNCTION).items() if names_code(target)]
    named += [key for key in values_having(plain, Role.RUNS_CODE) if key not in named]
    if plain["model"]["source"] == "demucs" and "/" in (plain["model"].get("name") or ""):
        named.append("model.name")  # A demucs package names the classes that unpack it.
    return named
