"""Serves the import statements in a saved model's functions, where the user's own package is not installed."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        saved = vars(self.modules[module.__name__])
        vars(module).update({name: value for name, value in saved.items() if not name.startswith("__")})


_FINDER = _Finder()


def offer(modules: dict[str, ModuleType]) -> None:
    """Lets these modules be imported if no others have their names. They hold only what the model uses."""
    _FINDER.modules.update(modules)
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
