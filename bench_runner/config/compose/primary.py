"""Completes a user's primary config, which need not name the groups and keys whose shipped defaults it keeps."""

from collections.abc import Iterator
from typing import Protocol

from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from bench_runner.config.registry import REGISTRIES
from bench_runner.core.tree import Tree

COMPLETED = "bench_runner_defaults"  # the name of the config that adds the shipped defaults to the user's
_OF_ONE_KIND = ("model", "data", "launcher")  # Their keys depend on the kind, so two kinds cannot be merged.


class _Repository(Protocol):
    def load_config(self, config_path: str) -> ConfigResult | None: ...


def completed_config(shipped_main: Tree, name: str, repository: _Repository) -> Tree:
    """Returns a primary config that has the shipped defaults, and over them the user's config `name`."""
    listed = set()
    written_out: set[str] = set()
    for result in _with_included(name, repository, seen=set()):
        for default in result.defaults_list or ():
            if isinstance(default, GroupDefault) and not default.is_override():
                listed.add(str(default.group).lstrip("/"))
        written_out.update(_whole_sections(result))
    shipped_groups = [entry for entry in shipped_main["defaults"] if isinstance(entry, dict)]
    missing_groups = [entry for entry in shipped_groups if entry.keys().isdisjoint(listed | written_out)]
    return shipped_main | {"defaults": ["_self_", *missing_groups, name]}


def _with_included(name: str, repository: _Repository, seen: set[str]) -> Iterator[ConfigResult]:
    """Yields a config, and those that its defaults list names without a group."""
    result = None if name in seen else repository.load_config(name)
    if result is None:  # Hydra says what is wrong.
        return
    seen.add(name)
    yield result
    for default in result.defaults_list or ():
        if isinstance(default, ConfigDefault) and not default.is_self():
            yield from _with_included(str(default.path).lstrip("/"), repository, seen)


def _whole_sections(result: ConfigResult) -> Iterator[str]:
    """Yields the groups whose section a file writes out itself, as `model: {source: custom, ...}` does."""
    content = OmegaConf.to_container(result.config)
    assert isinstance(content, dict)
    if content.get("suite"):
        yield "suite"
    for group in _OF_ONE_KIND:
        section = content.get(group)
        if isinstance(section, dict) and REGISTRIES[group].tag in section:
            yield group


class CompletedConfig(ConfigSource):
    """A Hydra config source that holds only the config `COMPLETED`."""

    def __init__(self, content: Tree) -> None:
        super().__init__("bench-runner", f"{self.scheme()}://")
        self._content = content

    @staticmethod
    def scheme() -> str:
        return "completed"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return config_path == COMPLETED

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []

    def load_config(self, config_path: str) -> ConfigResult:
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(self._content), {"package": None})
