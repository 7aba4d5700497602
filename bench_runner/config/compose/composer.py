"""Composes config with Hydra. This is the only module that uses `hydra._internal`.

Hydra resolves the defaults list. The files on it are then merged as plain dictionaries, once for each
combination of groups, because Hydra's own merge takes about 0.1 s for every point of a sweep.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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
from bench_runner.config.compose.interpolation import resolve
from bench_runner.config.compose.plugin_options import PluginOptions, with_plugin_options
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
    files: list[tuple[str, Tree]]  # each file's path in conf/ and what it contributed, in merge order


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
        if isinstance(defaults, list) and "hydra/launcher" in str(defaults):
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


@cache
def _parse_choice(line: str) -> Override:
    return OverridesParser.create().parse_override(line)


@contextmanager
def _hydra_errors() -> Iterator[None]:
    """Raises Hydra's and OmegaConf's errors as UsageError."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        raise UsageError(str(error).split("Config search path:")[0].strip()) from None
    except RecursionError:
        raise UsageError(
            "A config file includes itself through its `defaults`. A file with a shipped name replaces the "
            "shipped one and cannot extend it, so give yours a name of its own."
        ) from None


class Composer:
    """Composes configs from the shipped conf/ and the user's `--config-dir` folders, which come first."""

    def __init__(self, config_dirs: Sequence[Path] = (), config_name: str | None = None) -> None:
        version.setbase("1.3")
        self.config_dirs = [Path(folder).expanduser().resolve() for folder in config_dirs]
        self._name = (config_name or MAIN_CONFIG).removesuffix(".yaml")
        self._search_path = create_config_search_path(f"file://{shipped_conf()}")
        for folder in self.config_dirs:
            _check_config_dir(folder)
            if is_hydra_project(folder):
                continue
            # Hydra puts --config-dir last, where a file with a shipped name would be ignored.
            self._search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
        self._repository = CachingConfigRepository(_BenchRunnerRepository(self._search_path))
        self.foreign_models: dict[str, Path] = {}  # the model files of Hydra projects, by name
        for folder in self.config_dirs:
            self.foreign_models |= models_in(folder)
        self._files: dict[tuple[str, str | None], Tree] = {}
        self._composed: dict[tuple[str, ...], Composed] = {}
        self._is_group = cache(self._repository.group_exists)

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

    def compose(self, choices: tuple[str, ...]) -> Composed:
        """Returns the config for some group overrides, such as `("model=resnet18", "precision=bf16")`."""
        if choices not in self._composed:
            with _hydra_errors():
                self._composed[choices] = self._compose(choices)
        return self._composed[choices]

    def _compose(self, choices: tuple[str, ...]) -> Composed:
        defaults = create_defaults_list(
            self._repository,
            self._name,
            [_parse_choice(line) for line in choices],
            prepend_hydra=False,
            skip_missing=False,
        )
        files = [(str(default.config_path), self._load(default)) for default in defaults.defaults]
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
        with _hydra_errors(), with_plugin_options(self._search_path) as search_path:
            try:
                Hydra.create_main_hydra2("bench-runner", search_path).show_info(topic, self._name, overrides)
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


def _check_config_dir(folder: Path) -> None:
    """Raises for a `--config-dir` that would hide the main config, or whose files would be silently ignored."""
    if not folder.is_dir():
        raise UsageError(f"--config-dir {folder} is not a folder.")
    if (folder / f"{MAIN_CONFIG}.yaml").exists() and folder != shipped_conf() and not is_hydra_project(folder):
        raise UsageError(
            f"{folder / MAIN_CONFIG}.yaml has the name of bench-runner's main config and would hide it. "
            f"Rename it to mine.yaml, start it with `defaults: [{MAIN_CONFIG}, _self_]`, "
            "and add --config-name mine."
        )
    for misnamed in folder.glob("*/*.yml"):
        if (shipped_conf() / misnamed.relative_to(folder).with_suffix(".yaml")).exists():
            raise UsageError(f"Hydra reads only .yaml files. Rename {misnamed} to {misnamed.stem}.yaml.")
