"""Imports the function that a `target` names, so that it can import its neighbours."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from bench_runner.core.errors import nearest
from bench_runner.core.targets import checkout_of, split_target


def import_target(target: str) -> Callable[..., Any]:
    """The object that `file.py:name` or `package.module:name` names."""
    file, location, name = split_target(target)
    add_import_folder(Path.cwd())
    while not file and "." in location and not _is_module(location):  # as in package.Class.from_pretrained
        location, _, owner = location.rpartition(".")
        name = f"{owner}.{name}"
    module = _import_file(file) if file else importlib.import_module(location)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise AttributeError(f"{location} defines no {name}. {nearest(name, defined)}") from None


def _is_module(name: str) -> bool:
    """Whether a dotted name is a module, and not an attribute of one. Raises if it is neither."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        parent, _, attribute = (error.name or "").rpartition(".")
        is_part_of_name = f"{name}.".startswith(f"{error.name}.")
        if is_part_of_name and hasattr(sys.modules.get(parent), attribute):
            return False
        raise
    return True


def add_import_folder(folder: Path) -> None:
    """Puts a folder first on `sys.path`."""
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))


def forget_package(package: str) -> None:
    """Takes a package and its modules out of `sys.modules`, so that the next import looks for them again."""
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def prefer_checkout(root: Path, package: str) -> None:
    """Makes a package come from a checkout, even if the fork server has imported the installed one."""
    forget_package(package)
    add_import_folder(root)


def _import_file(file: Path) -> ModuleType:
    """Imports a file as a member of its package if it has one, so that relative imports work too."""
    names = [] if file.stem == "__init__" else [file.stem]
    root = file.parent
    while (root / "__init__.py").exists():
        names.insert(0, root.name)
        root = root.parent
    checkout = checkout_of(root)
    if checkout and str(checkout) not in sys.path:
        sys.path.append(str(checkout))
    if root != file.parent:
        sys.path.append(str(file.parent))  # last, or the package's `types.py` would hide Python's
    add_import_folder(root)

    if all(name.isidentifier() for name in names) and _imports_from(names[0], root):
        return importlib.import_module(".".join(names))
    # `my-net.py` is no module name, and `profile.py` is taken.
    spec = importlib.util.spec_from_file_location("bench_runner_target_" + "_".join(names).replace(".", "_"), file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file.")
    if spec.name in sys.modules:
        return sys.modules[spec.name]
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _imports_from(name: str, folder: Path) -> bool:
    """Whether `import name` gives the module or package of that name in the folder."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return spec is not None and spec.origin in (str(folder / f"{name}.py"), str(folder / name / "__init__.py"))
