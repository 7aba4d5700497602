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
    """An outside plug-in cannot be loaded, or clashes with another."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"A plug-in is broken: {detail}")


@dataclass(frozen=True)
class Plugin:
    """An entry point that names a spec."""

    name: str
    target: str  # as `module:name`
    package: str | None = None  # None for a built-in one
    version: str | None = None


@cache
def _builtin_entry_points() -> dict[str, dict[str, str]]:
    """Returns bench-runner's entry points: for each group, the targets by name.

    They come from pyproject.toml itself, so that a checkout needs no installing and no start-up searches all packages.
    """
    pyproject = tomllib.loads(shipped("pyproject.toml").read_text("utf-8"))
    return pyproject["project"]["entry-points"]


@cache
def _outside_plugins() -> dict[str, list[Plugin]]:
    """Returns the plug-ins of other packages, by group."""
    from importlib.metadata import entry_points

    installed = entry_points()
    plugins: dict[str, list[Plugin]] = {}
    for group in _builtin_entry_points():
        plugins[group] = [
            Plugin(name=point.name, target=point.value, package=point.dist.name, version=point.dist.version)
            for point in installed.select(group=group)
            if point.dist and point.dist.name.replace("_", "-") != "bench-runner"
        ]
    return plugins


class Registry(Generic[S]):
    """The plug-ins of one kind, such as the optimize modes, both built in and from other packages."""

    def __init__(self, group: str, base: type[S], section: str, tag: str | None) -> None:
        """`section` is their place in the config, and `tag` the key there that names the plug-in.

        Without a tag, the section holds any number of plug-ins, each under its name.
        """
        self.group = f"bench_runner.{group}"
        self.base = base
        self.section = section
        self.tag = tag
        self._loaded: dict[str, type[S]] = {}
        self.spec_or_base: Callable[[str], type[S]] = cache(self._spec_or_base)

    @property
    def builtin(self) -> dict[str, str]:
        """The targets of the built-in plug-ins, by name."""
        return _builtin_entry_points()[self.group]

    def outside(self) -> list[Plugin]:
        """Returns the plug-ins of other packages, sorted by name."""
        return sorted(_outside_plugins()[self.group], key=lambda plugin: plugin.name)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.builtin, *(plugin.name for plugin in self.outside())]))

    def spec(self, name: str) -> type[S]:
        """Returns a plug-in's spec. Raises UsageError if the plug-in is missing or broken."""
        if name not in self._loaded:
            self._loaded[name] = self.load(self._find(name))
        return self._loaded[name]

    def _spec_or_base(self, name: str) -> type[S]:
        """Returns a plug-in's spec, or else the base class, so that stored results open once their plug-in is gone."""
        try:
            return self.spec(name)
        except UsageError:
            return self.base

    def load(self, plugin: Plugin) -> type[S]:
        """Imports a plug-in's spec, and checks what it declares."""
        with self._blaming(plugin):
            if plugin.package and plugin.name in self.builtin:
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
        """Imports a plug-in's implementation, which may import torch."""
        return self.imported(name, self.spec(name).implementation)

    def imported(self, name: str, target: str) -> Any:
        """Imports something that a plug-in's spec names. A failure is reported as that plug-in's."""
        with self._blaming(self._find(name)):
            return pkgutil.resolve_name(target)

    def _find(self, name: str) -> Plugin:
        if name in self.builtin:
            return Plugin(name, self.builtin[name])
        matches = [plugin for plugin in self.outside() if plugin.name == name]
        key = f"{self.section}.{self.tag}" if self.tag else self.section
        if not matches:
            hint = nearest(name, self.names())
            raise UsageError(f"{key}={name} does not exist. {hint} If a plug-in adds it, install that.")
        if len(matches) > 1:
            packages = " and ".join(sorted(str(plugin.package) for plugin in matches))
            raise BrokenPlugin(f"{packages} both add {key}={name}. Uninstall one.")
        return matches[0]

    @contextmanager
    def _blaming(self, plugin: Plugin) -> Iterator[None]:
        """Raises any failure of an outside plug-in as BrokenPlugin, which names its package."""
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


MODES = Registry("modes", ModeSpec, section="optimize", tag="mode")
BENCHMARKS = Registry("benchmarks", BenchmarkSpec, section="suite", tag=None)
MODELS = Registry("models", ModelSpec, section="model", tag="source")
DATA = Registry("data", DataSpec, section="data", tag="source")
LAUNCHERS = Registry("launchers", LauncherSpec, section="launcher", tag="kind")
REGISTRIES: dict[str, Registry[Any]] = {
    registry.section: registry for registry in (MODELS, MODES, BENCHMARKS, DATA, LAUNCHERS)
}
