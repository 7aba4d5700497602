"""Makes each outside plug-in an option of its group, so that `optimize=NAME` needs no YAML file."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from bench_runner.config.registry import REGISTRIES
from bench_runner.core.tree import Tree

_PROVIDER = "plug-ins"


def _options(group: str) -> dict[str, Tree]:
    """Returns what the YAML file of each outside plug-in of a group would hold, by the plug-in's name."""
    registry = REGISTRIES.get(group)
    if registry is None:
        return {}
    names = [plugin.name for plugin in registry.outside() if plugin.name not in registry.builtin]
    if registry.tag:
        return {name: {registry.tag: name} for name in names}
    return {name: {name: {}} for name in names}


def _content(config_path: str) -> Tree | None:
    group, _, name = config_path.removesuffix(".yaml").partition("/")
    return _options(group).get(name)


class PluginOptions(ConfigSource):
    """A Hydra config source of the plug-ins. It comes last, so it is asked only for a name that no file has."""

    def __init__(self) -> None:
        super().__init__(_PROVIDER, f"{self.scheme()}://")

    @staticmethod
    def scheme() -> str:
        return "plugins"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in REGISTRIES

    def is_config(self, config_path: str) -> bool:
        return _content(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter == ObjectType.GROUP:
            return []
        return sorted(_options(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(_content(config_path)), {"package": None})


@contextmanager
def with_plugin_options(search_path: ConfigSearchPath, more_files: dict[str, Tree]) -> Iterator[ConfigSearchPath]:
    """Yields the search path with the same options and `more_files` as temporary files, for Hydra's own `--info`."""
    with tempfile.TemporaryDirectory() as folder:
        for group in REGISTRIES:
            Path(folder, group).mkdir()
            for name, content in _options(group).items():
                OmegaConf.save(content, Path(folder, group, f"{name}.yaml"))
        for name, content in more_files.items():
            OmegaConf.save(content, Path(folder, f"{name}.yaml"))
        extended = copy.deepcopy(search_path)
        extended.append(_PROVIDER, f"file://{folder}", SearchPathQuery(provider="main"))
        yield extended
