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
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bench_runner.config.compose.foreign_models import is_of_a_project, models_in
from bench_runner.config.compose.hydra_launcher import translate_default
from bench_runner.config.compose.interpolation import resolve
from bench_runner.config.compose.plugin_options import PluginOptions, with_plugin_options
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.shipped import shipped
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import describe_yaml_error, read_yaml_text

MAIN_CONFIG, UNUSED_KEYS = "config", "hydra"
_OF_A_RUN = ("sweeper.params", "job.env_set", "callbacks")


def shipped_conf() -> Path:
    return shipped("conf")


@dataclass(frozen=True)
class Composed:
    config: Tree  # shared between calls, so copy it before changing it
    choices: dict[str, str | None]
    files: list[tuple[str, Tree]]  # each file's path in conf/ and what it contributed, in merge order


class _CheckedFiles(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_yaml_text(path)
        try:
            is_mapping = isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None)
            config = OmegaConf.create(text) if is_mapping else None
        except yaml.YAMLError as error:
            raise UsageError(describe_yaml_error(path, text, error)) from None
        except OmegaConfBaseException as error:
            raise UsageError(f"{path}: {str(error).splitlines()[0]}") from None
        if config is None:
            raise UsageError(f"{path} must hold `key: value` lines.")
        return ConfigResult(self.provider, f"file://{self.path}", config, self._get_header_dict(text))


class _OwnFiles(_CheckedFiles):
    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        listed = cast(Tree, OmegaConf.to_container(result.config)).get("defaults")
        if isinstance(listed, list) and "hydra/launcher" in str(listed):
            OmegaConf.update(result.config, "defaults", list(map(translate_default, listed)), merge=False)
        return result


def _is_users(source: ConfigSource) -> bool:
    return source.scheme() == "file" and Path(source.path) != shipped_conf()


class _Repository(ConfigRepository):
    files = _CheckedFiles

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [
            self.files(source.provider, f"file://{source.path}") if _is_users(source) else source
            for source in self.sources
        ]


class _OwnRepository(_Repository):
    files = _OwnFiles

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources.append(PluginOptions())


@cache
def _parse_choice(line: str) -> Override:
    return OverridesParser.create().parse_override(line)


@contextmanager
def _hydra_errors() -> Iterator[None]:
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
    def __init__(self, config_dirs: Sequence[Path] = (), config_name: str | None = None) -> None:
        version.setbase("1.3")
        self.config_dirs = [Path(folder).expanduser().resolve() for folder in config_dirs]
        self._name = (config_name or MAIN_CONFIG).removesuffix(".yaml")
        self._search_path = create_config_search_path(f"file://{shipped_conf()}")
        for folder in self.config_dirs:
            _check_config_dir(folder)
            if is_of_a_project(folder):
                continue
            # Hydra puts --config-dir last, where a file with a shipped name would be ignored.
            self._search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
        self._repository = CachingConfigRepository(_OwnRepository(self._search_path))
        self.foreign_models = {name: path for one in self.config_dirs for name, path in models_in(one).items()}
        self._files: dict[tuple[str, str | None], Tree] = {}
        self._composed: dict[tuple[str, ...], Composed] = {}
        self._is_group = cache(self._repository.group_exists)

    def is_group(self, key: str) -> bool:
        return self._is_group(key.partition("@")[0])

    def options(self, group: str) -> list[str]:
        own = self._repository.get_group_options(group.partition("@")[0], ObjectType.CONFIG)
        return list(dict.fromkeys([*own, *self.foreign_models])) if group == "model" else own

    def check_option(self, group: str, option: str) -> None:
        if self._repository.config_exists(f"{group}/{option}"):
            return
        for folder in self.config_dirs:
            if (misnamed := folder / group / f"{option}.yml").exists():
                raise UsageError(f"Hydra reads only .yaml files. Rename {misnamed} to {option}.yaml.")
        raise UsageError(f"{group}={option} does not exist. {nearest(option, self.options(group))}")

    def compose(self, choices: tuple[str, ...]) -> Composed:
        """The config for some group overrides, such as `("model=resnet18", "precision=bf16")`."""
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
        key = (str(default.config_path), default.package)
        if key not in self._files:
            result = self._repository.load_config(key[0])
            assert result is not None
            content = cast(Tree, OmegaConf.to_container(result.config))
            content.pop("defaults", None)
            for name in reversed(default.package.split(".") if default.package else []):
                content = {name: content}
            self._files[key] = content
        return self._files[key]

    def print_info(self, topic: str, overrides: list[str]) -> None:
        """Hydra's own `--info`."""
        root = logging.getLogger()
        level, handlers = root.level, list(root.handlers)  # Hydra prints through logging, and leaves it changed.
        with _hydra_errors(), with_plugin_options(self._search_path) as search_path:
            try:
                Hydra.create_main_hydra2("bench-runner", search_path).show_info(topic, self._name, overrides)
            finally:
                GlobalHydra.instance().clear()
                root.setLevel(level)
                root.handlers[:] = handlers


def compose_foreign(conf_dir: Path, overrides: list[str]) -> Tree:
    plain = load_foreign(conf_dir, MAIN_CONFIG, overrides)
    try:
        return resolve(plain, keeps_secrets=False)
    except UsageError as error:
        raise UsageError(f"In {conf_dir}: {error}") from None


def load_foreign(conf_dir: Path, name: str, overrides: list[str], reports_unused: bool = False) -> Tree:
    """Another application's config, as Hydra itself composes it, but unresolved and without its plugins.

    With `reports_unused`, it lists the keys of `hydra` that would change that application's run, under UNUSED_KEYS.
    """
    version.setbase("1.3")
    loader = ConfigLoaderImpl(create_config_search_path(f"file://{conf_dir}"))
    loader.repository = _Repository(loader.config_search_path)
    no_plugins = ["hydra/hydra_logging=default", "hydra/job_logging=default", "hydra/launcher=basic"]
    try:
        with _hydra_errors():
            config = loader.load_configuration(name, [*overrides, *no_plugins], RunMode.RUN)
            with open_dict(config):
                own = cast(Tree, OmegaConf.to_container(config["hydra"]))
                del config["hydra"]
            plain = cast(Tree, OmegaConf.to_container(config))
            unused = [key for key in _OF_A_RUN if tree.get(own, key)]
            return plain | {UNUSED_KEYS: unused} if unused and reports_unused else plain
    except UsageError as error:
        raise UsageError(f"In {conf_dir}: {error}") from None


def _check_config_dir(folder: Path) -> None:
    if not folder.is_dir():
        raise UsageError(f"--config-dir {folder} is not a folder.")
    if (folder / f"{MAIN_CONFIG}.yaml").exists() and folder != shipped_conf() and not is_of_a_project(folder):
        raise UsageError(
            f"{folder / MAIN_CONFIG}.yaml has the name of bench-runner's main config and would hide it. "
            f"Rename it to mine.yaml, start it with `defaults: [{MAIN_CONFIG}, _self_]`, "
            "and add --config-name mine."
        )
    for misnamed in folder.glob("*/*.yml"):
        if (shipped_conf() / misnamed.relative_to(folder).with_suffix(".yaml")).exists():
            raise UsageError(f"Hydra reads only .yaml files. Rename {misnamed} to {misnamed.stem}.yaml.")
