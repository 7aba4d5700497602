"""Finds specs by their entry points. A plug-in is imported only once something names it."""

import pkgutil
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

from bench_runner.backends.spec import ModeSpec
from bench_runner.benchmarks.spec import BenchmarkSpec
from bench_runner.config.spec import Spec
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.shipped import shipped
from bench_runner.data.spec import DataSpec
from bench_runner.models.spec import ModelSpec
from bench_runner.run.spec import LauncherSpec

S = TypeVar("S", bound=Spec)


class BrokenPlugin(UsageError):
    def __init__(self, detail: str) -> None:
        super().__init__(f"A plug-in is broken: {detail}")


@dataclass(frozen=True)
class Plugin:
    name: str
    target: str
    package: str | None = None  # None for our own
    version: str | None = None


@cache
def _own_entry_points() -> dict[str, dict[str, str]]:
    """From pyproject.toml itself, so that a checkout needs no installing and no start-up searches all packages."""
    points: dict[str, dict[str, str]] = tomllib.loads(shipped("pyproject.toml").read_text("utf-8"))["project"][
        "entry-points"
    ]
    return points


@cache
def _installed() -> dict[str, list[Plugin]]:
    """Those of other packages, by group."""
    from importlib.metadata import entry_points

    found: dict[str, list[Plugin]] = {group: [] for group in _own_entry_points()}
    every = entry_points()
    for group, plugins in found.items():
        for point in every.select(group=group):
            if point.dist and point.dist.name.replace("_", "-") != "bench-runner":
                plugins.append(Plugin(point.name, point.value, point.dist.name, point.dist.version))
    return found


class Registry(Generic[S]):
    def __init__(self, group: str, base: type[S], section: str, tag: str | None) -> None:
        """`section` is its place in the config, and `tag` the key there that names the plug-in."""
        self.group, self.base, self.section, self.tag = f"bench_runner.{group}", base, section, tag
        self._loaded: dict[str, type[S]] = {}
        self.spec_or_base: Callable[[str], type[S]] = cache(self._spec_or_base)

    @property
    def own(self) -> dict[str, str]:
        return _own_entry_points()[self.group]

    def outside(self) -> list[Plugin]:
        return sorted(_installed()[self.group], key=lambda plugin: plugin.name)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.own, *(plugin.name for plugin in self.outside())]))

    def spec(self, name: str) -> type[S]:
        """Raises UsageError if the plug-in is missing or broken."""
        if name not in self._loaded:
            self._loaded[name] = self.load(self._find(name))
        return self._loaded[name]

    def _spec_or_base(self, name: str) -> type[S]:
        """For stored results, which open also once their plug-in is gone."""
        try:
            return self.spec(name)
        except UsageError:
            return self.base

    def load(self, plugin: Plugin) -> type[S]:
        with self._blaming(plugin):
            if plugin.package and plugin.name in self.own:
                raise ValueError("bench-runner has one of that name, which is used instead")
            spec: type[S] = pkgutil.resolve_name(plugin.target)
            if not (isinstance(spec, type) and issubclass(spec, self.base)):
                raise TypeError(f"{plugin.target} must be a subclass of {self.base.__name__}")
            if not spec.implementation:
                raise TypeError(f"{plugin.target} names no implementation")
            if plugin.package:
                spec.check_declaration()
        return spec

    def implementation(self, name: str) -> Any:
        return self.imported(name, self.spec(name).implementation)

    def imported(self, name: str, target: str) -> Any:
        """Something that the plug-in's spec names."""
        with self._blaming(self._find(name)):
            return pkgutil.resolve_name(target)

    def _find(self, name: str) -> Plugin:
        if name in self.own:
            return Plugin(name, self.own[name])
        found = [plugin for plugin in self.outside() if plugin.name == name]
        key = f"{self.section}.{self.tag}" if self.tag else self.section
        if not found:
            hint = nearest(name, self.names())
            raise UsageError(f"{key}={name} does not exist. {hint} If a plug-in adds it, install that.")
        if len(found) > 1:
            packages = " and ".join(sorted(str(plugin.package) for plugin in found))
            raise BrokenPlugin(f"{packages} both add {key}={name}. Uninstall one.")
        return found[0]

    @contextmanager
    def _blaming(self, plugin: Plugin) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if plugin.package is None:
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            raise BrokenPlugin(
                f"{plugin.name} in {self.group}, of the package {plugin.package} {plugin.version}. "
                f"{cause}. Update or uninstall that package."
            ) from error


MODES = Registry("modes", ModeSpec, "optimize", "mode")
BENCHMARKS = Registry("benchmarks", BenchmarkSpec, "suite", None)
MODELS = Registry("models", ModelSpec, "model", "source")
DATA = Registry("data", DataSpec, "data", "source")
LAUNCHERS = Registry("launchers", LauncherSpec, "launcher", "kind")
REGISTRIES: dict[str, Registry[Any]] = {one.section: one for one in (MODELS, MODES, BENCHMARKS, DATA, LAUNCHERS)}
