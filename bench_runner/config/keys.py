"""Finds the keys that have a role. A section's name stands for all of its keys.

A key's role depends on the plug-in that defines it: `model.config` is hashed for one source, and not for another.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Annotated, Any, Literal, get_args, get_origin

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
    """Returns the sections that a field with this annotation can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    origin = get_origin(annotation)
    if origin in (dict, list):
        return []
    if origin is Annotated:
        return sections_of(get_args(annotation)[0])
    return [section for part in get_args(annotation) for section in sections_of(part)]


def choices_of(annotation: object) -> list[object]:
    """Returns the literal values that a field with this annotation takes."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def _fields_of(section: type[Section], prefix: str) -> Fields:
    """Returns a section's fields, and those of the sections within it."""
    fields = {}
    for name, info in section.model_fields.items():
        fields[prefix + name] = info
        for inner in sections_of(info.annotation):
            fields |= _fields_of(inner, f"{prefix}{name}.")
    return fields


class Keys:
    """The dotted keys of the config with some plug-ins. `all` lists them, and `having(role)` those with a role."""

    def __init__(self, plugins: Iterable[tuple[str, str]]) -> None:
        """`plugins` has the section and the name of each plug-in whose keys count."""
        self._fields = list(_fields_of(Config, "").items())  # not a dict, since two plug-ins may have the same key
        for section, name in plugins:
            registry = REGISTRIES[section]
            if registry.tag:
                prefix = f"{section}."
            else:  # A benchmark has a section of its own within `suite`.
                prefix = f"{section}.{name}."
                self._fields.append((f"{section}.{name}", FieldInfo()))
            self._fields += _fields_of(registry.spec_or_base(name), prefix).items()
        self.fields: Fields = dict(self._fields)
        self.all = tuple(self.fields)
        self.having = cache(self._having)

    def _having(self, role: Role) -> tuple[str, ...]:
        keys = []
        for key, info in self._fields:
            if any(isinstance(mark, Role) and role in mark for mark in info.metadata):
                keys.append(key)
        return tuple(dict.fromkeys(keys))

    @cached_property
    def derived(self) -> dict[str, tuple[str, ...]]:
        """Each key that planning fills in, with the keys that it is filled in from."""
        derived = {}
        for key, info in self._fields:
            section = key.rpartition(".")[0]
            for mark in info.metadata:
                if isinstance(mark, DerivedFrom):
                    derived[key] = tuple(f"{section}.{name}".rstrip(".") for name in mark.keys)
        return derived


_cached_keys = cache(Keys)


def _plugins_of(plain: Tree) -> tuple[tuple[str, str], ...]:
    """Returns the section and the name of each plug-in that a config names."""
    plugins = []
    for section, registry in REGISTRIES.items():
        content = plain.get(section)
        if not isinstance(content, dict):
            continue
        if registry.tag:
            plugins.append((section, str(content.get(registry.tag))))
        else:
            plugins += [(section, str(name)) for name, options in content.items() if options is not None]
    return tuple(plugins)


def keys_of(plain: Tree) -> Keys:
    """Returns the keys of the plug-ins that one config names."""
    return _cached_keys(_plugins_of(plain))


def require_plugins(plain: Tree) -> None:
    """Raises UsageError if a plug-in that a config names is missing or broken."""
    for config in with_its_original(plain):
        for section, name in _plugins_of(config):
            REGISTRIES[section].spec(name)


@cache
def builtin_keys() -> Keys:
    """Returns the keys of all built-in plug-ins."""
    return Keys((section, name) for section, registry in REGISTRIES.items() for name in registry.builtin)


def keys_around(key: str) -> Keys:
    """Returns the keys that a typed key may be among, before its plug-in is known.

    Outside plug-ins are imported only if no built-in one has the key.
    """
    section, _, rest = key.partition(".")
    registry = REGISTRIES.get(section)
    name = rest.partition(".")[0]
    if not registry or not rest or f"{section}.{name}" in builtin_keys().all:
        return builtin_keys()
    if registry.tag:
        return _cached_keys(tuple((section, plugin) for plugin in registry.names()))
    return _cached_keys(((section, name),))


def is_users_key(key: object) -> bool:
    """Returns whether a key lies outside all of bench-runner's, as a helper key does."""
    return str(key).partition(".")[0] not in Config.model_fields


def has_role(key: str, role: Role) -> bool:
    return key in keys_around(key).having(role)


def is_free_form(key: str) -> bool:
    """Returns whether a key is, or lies in, a section that takes any key, such as `model.kwargs`."""
    return tree.is_under(key, keys_around(key).having(Role.FREE_FORM))


def values_having(plain: Tree, role: Role) -> dict[str, Any]:
    """Returns the values of a config's keys with a role, by key. Those that are not set are left out."""
    values = {}
    for key in keys_of(plain).having(role):
        value = tree.get(plain, key)
        if value:
            values[key] = value
    return values


def files_by_content(plain: Tree) -> dict[str, str]:
    """Returns the paths of the files that are pinned by their bytes, by key.

    A key that takes either a function or a file counts only if it has a file.
    """
    return {
        key: path
        for key, path in values_having(plain, Role.CONTENT).items()
        if key not in keys_of(plain).having(Role.FUNCTION) or is_saved_file(path)
    }


def runs_code(plain: Tree) -> list[str]:
    """Returns the keys of this config that make a worker run code from outside the installed model sources."""
    keys = [key for key, target in values_having(plain, Role.FUNCTION).items() if names_code(target)]
    keys += [key for key in values_having(plain, Role.RUNS_CODE) if key not in keys]
    model = plain["model"]
    if model["source"] == "demucs" and "/" in (model.get("name") or ""):
        keys.append("model.name")  # A demucs package names the classes that unpack it.
    return keys
