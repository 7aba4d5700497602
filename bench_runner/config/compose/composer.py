"""Composes config with Hydra. This is the only module that uses `hydra._internal`.

Hydra resolves the defaults list. The files on it are then merged as plain dictionaries, once for each
combination of groups, because Hydra's own merge takes about 0.1 s for every point of a sweep.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import Container, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench_runner.config.compose.foreign_models import is_hydra_project, models_in
from bench_runner.config.compose.hydra_launcher import translate_default
from bench_runner.config.compose.hydra_section import JOB_NAME
from bench_runner.config.compose.interpolation import resolve
from bench_runner.config.compose.plugin_options import PluginOptions, with_plugin_options
from bench_runner.config.compose.primary import COMPLETED, CompletedConfig, completed_config
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.shipped import shipped
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import describe_yaml_error, read_yaml_text

MAIN_CONFIG = "config"
UNUSED_KEYS = "hydra"  # where `load_foreign` lists those of `_KEYS_THAT_CHANGE_A_RUN` that are set
_KEYS_THAT_CHANGE_A_RUN = ("sweeper.params", "job.env_set", "callbacks")


def shipped_conf() -> Path:
    """Returns the conf/ folder that comes with bench-runner."""
    return shipped("conf")


@dataclass(frozen=True)
class Composed:
    """The merged files of one choice of groups, before any other override is applied."""

    config: Tree  # shared between calls, so copy it before changing it
    choices: dict[str, str | None]  # each group's option
    # In merge order: the groups of each file and of those that included it, and what it contributed.
    files: list[tuple[set[str], Tree]]

    def from_group(self, *groups: str) -> Tree:
        """Returns what the files of these groups contribute, without what other files change in it."""
        merged: Tree = {}
        for its_groups, content in self.files:
            if its_groups.intersection(groups):
                tree.merge(merged, content)
        return merged


class _CheckedFiles(FileConfigSource):
    """A user's folder of YAML files, which are read in any encoding and within our limits on size."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_yaml_text(path)
        try:
            if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None):
                raise UsageError(f"{path} must hold `key: value` lines.")
            config = OmegaConf.create(text)
        except yaml.YAMLError as error:
            raise UsageError(describe_yaml_error(path, text, error)) from None
        except OmegaConfBaseException as error:
            raise UsageError(f"{path}: {str(error).splitlines()[0]}") from None
        return ConfigResult(self.provider, f"file://{self.path}", config, self._get_header_dict(text))


class _BenchRunnerFiles(_CheckedFiles):
    """A `--config-dir`. In its files, `hydra/launcher` on a defaults list chooses our launcher."""

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        defaults = _as_tree(result.config).get("defaults")
        if isinstance(defaults, list) and "hydra/" in str(defaults):
            translated = [translate_default(entry) for entry in defaults]
            OmegaConf.update(result.config, "defaults", translated, merge=False)
        return result


class _CheckedRepository(ConfigRepository):
    """Hydra's repository of config files, with each of the user's folders read by `folder_source`."""

    folder_source = _CheckedFiles

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [self._checked(source) for source in self.sources]

    def _checked(self, source: ConfigSource) -> ConfigSource:
        if source.scheme() == "file" and Path(source.path) != shipped_conf():
            return self.folder_source(source.provider, f"file://{source.path}")
        return source


class _BenchRunnerRepository(_CheckedRepository):
    """The repository of bench-runner's config, in which each outside plug-in is an option too."""

    folder_source = _BenchRunnerFiles

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources.append(PluginOptions())


def _as_tree(config: Container) -> Tree:
    """Returns a config as plain dictionaries, with its interpolations unresolved."""
    return cast(Tree, OmegaConf.to_container(config))


def _groups_above(default: ResultDefault, parents: dict[str | None, str | None]) -> set[str]:
    """Returns the top-level group of a file on the defaults list, and of each file through which it came there."""
    paths = [default.config_path]
    parent = default.parent
    while parent and parent not in paths:
        paths.append(parent)
        parent = parents.get(parent)
    return {str(path).partition("/")[0] for path in paths if "/" in str(path)}


@cache
def _parse_choice(line: str) -> Override:
    return OverridesParser.create().parse_override(line)


@contextmanager
def _hydra_errors() -> Iterator[None]:
    """Raises Hydra's and OmegaConf's errors as UsageError."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        message = str(error).split("Config search path:")[0].strip()
        raise UsageError(message.removeprefix(f"In '{COMPLETED}': ")) from None
    except RecursionError:
        raise UsageError(
            "A config file includes itself through its `defaults`. A file with a shipped name replaces the "
            "shipped one and cannot extend it, so give yours a name of its own."
        ) from None


class Composer:
    """Composes configs from the shipped conf/ and the user's folders, which come first.

    Only `config_path`, which is `--config-path`, may hold a config.yaml.
    """

    def __init__(
        self, config_dirs: Sequence[Path] = (), config_name: str | None = None, config_path: Path | None = None
    ) -> None:
        version.setbase("1.3")
        self.started_at = datetime.now()  # for ${now:...}
        self.config_name = (config_name or MAIN_CONFIG).removesuffix(".yaml")
        self.config_dirs = [Path(folder).expanduser().resolve() for folder in config_dirs]
        primary_dir = config_path.expanduser().resolve() if config_path else None
        if primary_dir:
            self.config_dirs = list(dict.fromkeys([primary_dir, *self.config_dirs]))
        for folder in self.config_dirs:
            _check_config_dir(folder, is_config_path=folder == primary_dir)
        self._own_dirs = [folder for folder in self.config_dirs if not is_hydra_project(folder)]
        self._search_path = create_config_search_path(f"file://{shipped_conf()}")
        for folder in self._own_dirs:
            # Hydra puts --config-dir last, where a file with a shipped name would be ignored.
            self._search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
        self._repository = CachingConfigRepository(_BenchRunnerRepository(self._search_path))
        with _hydra_errors():
            self._generated = self._complete_primary()
        self._repository.get_sources().extend(map(CompletedConfig, self._generated.values()))
        self._name = next(iter(self._generated), self.config_name)
        self.foreign_models: dict[str, Path] = {}  # the model files of Hydra projects, by name
        for folder in self.config_dirs:
            self.foreign_models |= models_in(folder)
        self._files: dict[tuple[str, str | None], Tree] = {}
        self._composed: dict[tuple[tuple[str, ...], bool], Composed] = {}
        self._is_group = cache(self._repository.group_exists)

    def _complete_primary(self) -> dict[str, Tree]:
        """Returns the config that adds the shipped defaults to a primary config of the user's, by its name."""
        if not self._repository.config_exists(self.config_name):
            names = [path.stem for folder in self.config_dirs for path in sorted(folder.glob("*.yaml"))]
            hint = nearest(self.config_name, names) or "Name its folder with --config-path."
            raise UsageError(f"--config-name {self.config_name}: there is no {self.config_name}.yaml. {hint}")
        if not any((folder / f"{self.config_name}.yaml").exists() for folder in self._own_dirs):
            return {}
        shipped_main = _as_tree(OmegaConf.load(shipped_conf() / f"{MAIN_CONFIG}.yaml"))
        return {COMPLETED: completed_config(shipped_main, self.config_name, self._repository)}

    def keys_in_files(self) -> set[str]:
        """Returns the keys that the files composed so far give a value."""
        return {key for content in self._files.values() for key, _ in tree.leaves(content)}

    def groups(self) -> list[str]:
        """Returns the names of the top-level groups, other than Hydra's own."""
        return [name for name in self._repository.get_group_options("", ObjectType.GROUP) if name != "hydra"]

    def is_group(self, key: str) -> bool:
        return self._is_group(key.partition("@")[0])

    def options(self, group: str) -> list[str]:
        """Returns the names that a group can be set to."""
        options = self._repository.get_group_options(group.partition("@")[0], ObjectType.CONFIG)
        if group == "model":
            return list(dict.fromkeys([*options, *self.foreign_models]))
        return options

    def check_option(self, group: str, option: str) -> None:
        """Raises UsageError unless the group has that option."""
        if self._repository.config_exists(f"{group}/{option}"):
            return
        for folder in self.config_dirs:
            misnamed = folder / group / f"{option}.yml"
            if misnamed.exists():
                raise UsageError(f"Hydra reads only .yaml files. Rename {misnamed} to {option}.yaml.")
        raise UsageError(f"{group}={option} does not exist. {nearest(option, self.options(group))}")

    def compose(self, choices: tuple[str, ...], skip_missing: bool = False) -> Composed:
        """Returns the config for some group overrides, such as `("model=resnet18", "precision=bf16")`.

        With `skip_missing`, a group whose option is `???` is left out.
        """
        key = (choices, skip_missing and bool(self.config_dirs))  # No shipped file has one.
        if key not in self._composed:
            with _hydra_errors():
                self._composed[key] = self._compose(choices, skip_missing)
        return self._composed[key]

    def _compose(self, choices: tuple[str, ...], skip_missing: bool) -> Composed:
        defaults = create_defaults_list(
            self._repository,
            self._name,
            [_parse_choice(line) for line in choices],
            prepend_hydra=False,
            skip_missing=skip_missing,
        )
        parents = {default.config_path: default.parent for default in defaults.defaults}
        files = [(_groups_above(default, parents), self._load(default)) for default in defaults.defaults]
        config: Tree = {}
        for _, content in files:
            tree.merge(config, content)
        return Composed(config, dict(defaults.overrides.known_choices), files)

    def _load(self, default: ResultDefault) -> Tree:
        """Returns what one file of the defaults list contributes, nested under its package."""
        path = str(default.config_path)
        key = (path, default.package)
        if key not in self._files:
            result = self._repository.load_config(path)
            assert result is not None
            content = _as_tree(result.config)
            content.pop("defaults", None)
            if default.package:
                for name in reversed(default.package.split(".")):
                    content = {name: content}
            self._files[key] = content
        return self._files[key]

    def print_info(self, topic: str, overrides: list[str]) -> None:
        """Prints Hydra's own `--info`."""
        root = logging.getLogger()  # Hydra prints through logging, and leaves it changed.
        level = root.level
        handlers = list(root.handlers)
        with _hydra_errors(), with_plugin_options(self._search_path, self._generated) as search_path:
            try:
                Hydra.create_main_hydra2(JOB_NAME, search_path).show_info(topic, self._name, overrides)
            finally:
                GlobalHydra.instance().clear()
                root.setLevel(level)
                root.handlers[:] = handlers


def compose_foreign(conf_dir: Path, overrides: list[str]) -> Tree:
    """Returns another application's main config, with its interpolations resolved."""
    plain = load_foreign(conf_dir, MAIN_CONFIG, overrides)
    try:
        return resolve(plain, keeps_secrets=False)
    except UsageError as error:
        raise UsageError(f"In {conf_dir}: {error}") from None


def load_foreign(conf_dir: Path, name: str, overrides: list[str], reports_unused: bool = False) -> Tree:
    """Returns another application's config, as Hydra itself composes it, but unresolved and without its plugins.

    With `reports_unused`, it lists the keys of `hydra` that would change that application's run, under UNUSED_KEYS.
    """
    version.setbase("1.3")
    loader = ConfigLoaderImpl(create_config_search_path(f"file://{conf_dir}"))
    loader.repository = _CheckedRepository(loader.config_search_path)
    no_plugins = ["hydra/hydra_logging=default", "hydra/job_logging=default", "hydra/launcher=basic"]
    try:
        with _hydra_errors():
            config = loader.load_configuration(name, [*overrides, *no_plugins], RunMode.RUN)
            with open_dict(config):
                hydra_section = _as_tree(config["hydra"])
                del config["hydra"]
            plain = _as_tree(config)
    except UsageError as error:
        raise UsageError(f"In {conf_dir}: {error}") from None
    unused = [key for key in _KEYS_THAT_CHANGE_A_RUN if tree.get(hydra_section, key)]
    if unused and reports_unused:
        plain[UNUSED_KEYS] = unused
    return plain


def _check_config_dir(folder: Path, is_config_path: bool) -> None:
    """Raises for a `--config-dir` that would hide the main config, or whose files would be silently ignored."""
    if not folder.is_dir():
        flag = "--config-path" if is_config_path else "--config-dir"
        raise UsageError(f"{flag} {folder} is not a folder.")
    has_main = (folder / f"{MAIN_CONFIG}.yaml").exists()
    if has_main and not is_config_path and folder != shipped_conf() and not is_hydra_project(folder):
        raise UsageError(
            f"{folder / MAIN_CONFIG}.yaml has the name of bench-runner's main config and would hide it. "
            "To use it, write --config-path in place of --config-dir. Or rename it, and give that as --config-name."
        )
    for misnamed in folder.glob("*/*.yml"):
        if (shipped_conf() / misnamed.relative_to(folder).with_suffix(".yaml")).exists():
            raise UsageError(f"Hydra reads only .yaml files. Rename {misnamed} to {misnamed.stem}.yaml.")
