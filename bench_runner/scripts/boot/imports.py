"""Runs code right after the script imports a module, so that we need not import it early."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import ModuleType
from typing import Any

Callback = Callable[[Any], object]


class _Loader:
    """Stands in for a module's loader, until the module runs."""

    def __init__(self, loader: Any, callbacks: list[Callback]) -> None:
        self._loader = loader
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and module.__spec__.loader is module.__loader__:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        while self._callbacks:
            self._callbacks.pop(0)(sys.modules.get(module.__name__, module))


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}
        self._searches: set[tuple[int, str]] = set()  # Another finder may ask all the others too.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        self._stay_first()
        search = (get_ident(), name)
        if not self.callbacks.get(name) or search in self._searches:
            return None
        self._searches.add(search)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searches.remove(search)
        # A folder of logs named `wandb` is a namespace package, which has no loader.
        if spec and hasattr(spec.loader, "exec_module"):
            vars(spec)["loader"] = _Loader(spec.loader, self.callbacks[name])
        return spec

    def _stay_first(self) -> None:
        """A finder that a library puts before this one may load torch without asking it. A search goes on unharmed."""
        if sys.meta_path[0] is not self and self in sys.meta_path:
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]


_FINDER = _Finder()


def when_imported(name: str, callback: Callback) -> None:
    """Calls `callback` with the module once it is imported, or now if it is already."""
    if sys.modules.get(name):
        callback(sys.modules[name])
        return
    _FINDER.callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
