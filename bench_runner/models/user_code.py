"""Imports the function that a `target` names, so that it can import its neighbours."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from bench_runner.core.errors import nearest
from bench_runner.core.targets import checkout_of, split_target


def import_target(target: str) -> Callable[..., Any]:
    file, location, name = split_target(target)
    add_import_folder(Path.cwd())
    while not file and "." in location and not _is_module(location):  # as in package.Class.from_pretrained
        location, _, owner = location.rpartition(".")
        name = f"{owner}.{name}"
    module = _import_file(file) if file else importlib.import_module(location)
    try:
        found: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        raise AttributeError(f"{location} defines no {name}. {nearest(name, own)}") from None
    return found


def _is_module(name: str) -> bool:
    """False only if its parent has an attribute of that name in place of a module."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        parent, _, last = (error.name or "").rpartition(".")
        if not (f"{name}.".startswith(f"{error.name}.") and hasattr(sys.modules.get(parent), last)):
            raise
        return False
    return True


def add_import_folder(folder: Path) -> None:
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))


def prefer_checkout(root: Path, package: str) -> None:
    """Makes a package come from a checkout, even if the fork server has imported the installed one."""
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    add_import_folder(root)


def _import_file(file: Path) -> ModuleType:
    """Imports a file as a member of its package if it has one, so that relative imports work too."""
    names, top = [] if file.stem == "__init__" else [file.stem], file.parent
    while (top / "__init__.py").exists():
        names.insert(0, top.name)
        top = top.parent
    if (checkout := checkout_of(top)) and str(checkout) not in sys.path:
        sys.path.append(str(checkout))
    if top != file.parent:
        sys.path.append(str(file.parent))  # last, or the package's `types.py` would hide Python's
    add_import_folder(top)

    name = ".".join(names)
    if all(part.isidentifier() for part in names) and _leads_to(names[0], top):
        return importlib.import_module(name)
    # `my-net.py` is no module name, and `profile.py` is taken.
    spec = importlib.util.spec_from_file_location("bench_runner_target_" + "_".join(names).replace(".", "_"), file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file.")
    if spec.name in sys.modules:
        return sys.modules[spec.name]
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _leads_to(name: str, folder: Path) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return spec is not None and spec.origin in (
        str(folder / f"{name}.py"),
        str(folder / name / "__init__.py"),
    )
