"""Completes an override: a group and its options, or a key and its values, for what the line has chosen so far.

The built-in keys come from keys.json, which `make docs` writes. The YAML files are only skimmed for their keys.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from bench_runner.config.output_dir import STORE_KEYS
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.shipped import shipped
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import SafeLoader, read_yaml_text

KEYS_FILE = Path(__file__).with_name("keys.json")

Values = dict[str, list[str]]  # by key: the values that it takes, if they are few

_GLOBAL_PACKAGE = re.compile(r"\s*#\s*@package\s+_global_")
_HYDRA_KEYS: Values = {"hydra.mode": ["RUN", "MULTIRUN"], **{key: [] for key in STORE_KEYS}}


def override_candidates(word: str, typed: Sequence[str], folders: Sequence[str], config_name: str) -> Iterator[str]:
    """Yields what `word` may become. A key is offered up to its next dot, so that the list stays short."""
    conf = _Conf([*(Path(os.path.expanduser(folder)) for folder in folders), shipped("conf")])  # noqa: PTH111
    conf.skim(config_name, typed)
    bare_word = word.lstrip("+~")
    prefix = word.removesuffix(bare_word)
    key, has_value, value = bare_word.partition("=")
    if has_value:
        last_value = re.split(r"[,\[]", value)[-1]
        start = word[: len(word) - len(last_value)]
        yield from (start + option for option in conf.values_of(key))
        return
    ending = "" if prefix == "~" else "="
    for group in conf.groups:
        if prefix or group in conf.choices:
            yield f"{prefix}{group}{ending}"
        elif not word:
            yield f"+{group}="
    for known in conf.known_keys():
        if known.startswith(key):
            part, has_more, _ = known.removeprefix(key).partition(".")
            yield f"{prefix}{key}{part}{has_more or ending}"


class _Conf:
    """The user's config folders and the shipped one, with what a command line chooses from them."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._schema = json.loads(KEYS_FILE.read_bytes())
        self.choices: dict[str, list[str]] = {}  # each group's options, of which a sweep has several
        self._configs: list[Tree] = []  # what each chosen file holds, under its package
        self._seen: set[Path] = set()

    def skim(self, config_name: str, typed: Sequence[str]) -> None:
        """Reads the primary config, and the files that it and the overrides choose."""
        self._read(shipped("conf") / "config.yaml", group="")
        self._read(self._find(config_name.removesuffix(".yaml")), group="")
        typed_choices = {}
        for override in typed:
            key, _, value = override.lstrip("+").partition("=")
            if key in self.groups:
                typed_choices[key] = value.strip("[]").split(",")
            else:
                self._configs.append({key: value})
        added_groups = [group for group in self.choices | typed_choices if group not in self._schema["plugins"]]
        for group in [*added_groups, *self._schema["plugins"]]:  # An experiment's file may choose the model.
            self.choices |= typed_choices
            for option in self.choices.get(group, ()):
                self._read(self._find(f"{group}/{option}"), group)

    @cached_property
    def groups(self) -> list[str]:
        return list({path.parent.name: None for folder in self._folders for path in folder.glob("[!.]*/*.yaml")})

    def known_keys(self) -> Values:
        """Returns the keys of the chosen files and plug-ins, and those that every config has."""
        in_files = dict(leaf for config in self._configs for leaf in tree.leaves(config))
        keys: Values = {key: [] for key in in_files if not tree.is_under(key, ("sweep", "hydra"))}
        keys |= self._schema["common"] | _HYDRA_KEYS
        for section, plugins in self._schema["plugins"].items():
            for name in self._chosen_plugins(section):
                if name in plugins["keys"]:
                    keys |= plugins["keys"][name]
                elif name in _outside_plugins(plugins["entry_points"]):
                    from bench_runner.cli.completion.schema import plugin_keys  # which takes pydantic's time

                    keys |= plugin_keys(section, name)
        return keys

    def values_of(self, key: str) -> list[str]:
        group = key.removeprefix("baseline.")
        if group not in self.groups:
            return self.known_keys().get(key, [])
        options = [path.stem for folder in self._folders for path in (folder / group).glob("*.yaml")]
        if group in self._schema["plugins"]:
            options += _outside_plugins(self._schema["plugins"][group]["entry_points"])
        return options

    def _chosen_plugins(self, section: str) -> set[str]:
        tag = self._schema["plugins"][section]["tag"]
        contents = [config[section] for config in self._configs if isinstance(config.get(section), dict)]
        names = {option for option in self.choices.get(section, ()) if not self._find(f"{section}/{option}")}
        if tag:
            return names | {str(content[tag]) for content in contents if tag in content}
        return names | {str(name) for content in contents for name in content}

    def _find(self, config_path: str) -> Path | None:
        paths = (folder / f"{config_path}.yaml" for folder in self._folders)
        return next(filter(os.path.isfile, paths), None)

    def _read(self, path: Path | None, group: str) -> None:
        """Notes a file's keys and choices, and those of the files that it extends. A broken file has none."""
        if path is None or path in self._seen:
            return
        self._seen.add(path)
        try:
            text = read_yaml_text(path)
            content = yaml.load(text, SafeLoader)
        except (OSError, UsageError, yaml.YAMLError):
            return
        if not isinstance(content, dict):
            return
        defaults = content.pop("defaults", None)
        for entry in defaults if isinstance(defaults, list) else ():
            self._follow(entry, group)
        if group and not _GLOBAL_PACKAGE.match(text):
            content = {group: content}
        self._configs.append(content)

    def _follow(self, entry: Any, group: str) -> None:
        """Follows an entry of a defaults list."""
        if isinstance(entry, str):
            self._read(self._find(f"{group}/{entry}".lstrip("/")), group)
        elif isinstance(entry, dict):
            for key, chosen in entry.items():
                options = chosen if isinstance(chosen, list) else [chosen]
                chosen_group = str(key).rpartition(" ")[2].lstrip("/")  # as in `override /model`
                self.choices[chosen_group] = [str(option) for option in options if option is not None]


def _outside_plugins(entry_point_group: str) -> list[str]:
    from importlib.metadata import entry_points

    points = entry_points(group=entry_point_group)
    return [point.name for point in points if not point.value.startswith("bench_runner.")]
