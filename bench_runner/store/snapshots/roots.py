"""Finds the folders that an experiment imports the user's code from, without importing any of it."""

import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from bench_runner.config.keys import values_having
from bench_runner.config.roles import Role
from bench_runner.core.targets import checkout_of, names_code, split_target
from bench_runner.core.tree import Tree

INSTALL_FOLDERS = {"site-packages", "dist-packages", "node_modules", "__pycache__"}

# A root's depth: how many folders without code may lie in a row on the way from it to one with code.
_DEPTH_IN_A_CHECKOUT = 3
_DEPTH_BESIDE_THE_CODE = 1
_DEPTH_IN_THE_WORKDIR = 0


def code_roots(plain: Tree) -> dict[Path, int]:
    """Returns the folders that an experiment imports from, nearest first, each with the depth to search it to.

    There are none if it runs no code of the user's.
    """
    search_path = [Path(folder).resolve() for folder in (plain["model"].get("root"), plain["workdir"]) if folder]
    folders = search_path[:-1]  # `model.root` always counts, and the working folder only beside other code.
    for target in _targets(plain):
        file, location, _ = split_target(target)
        if file:
            folders += _package_folders(file)
        else:
            folders += module_folders(location.partition(".")[0], search_path)
    if not folders:
        return {}

    roots = dict.fromkeys(folders, _DEPTH_BESIDE_THE_CODE)
    for folder in folders:
        checkout = checkout_of(folder)
        if checkout:
            roots[folder] = _DEPTH_IN_A_CHECKOUT
            roots[checkout] = _DEPTH_IN_A_CHECKOUT
    workdir = search_path[-1]
    roots.setdefault(workdir, _DEPTH_IN_THE_WORKDIR)
    return roots


def _targets(plain: Tree) -> list[str]:
    """Returns the user's functions that a config names, with the model's builder first."""
    targets = values_having(plain, Role.FUNCTION)
    keys = sorted(targets, key=lambda key: key != "model.target")
    return [targets[key] for key in keys if names_code(targets[key])]


def _package_folders(file: Path) -> Iterator[Path]:
    """Yields a file's folder, and those above it up to the one that its package is imported from."""
    for folder in file.parents:
        yield folder
        if not (folder / "__init__.py").exists():
            return


def module_folders(name: str, search_path: list[Path]) -> Iterator[Path]:
    """Yields a top-level package's folder and the folder that it is imported from, unless it is an installed one."""
    for location in _module_locations(name, search_path):
        path = Path(location).resolve()
        if INSTALL_FOLDERS.intersection(path.parts) or path.is_relative_to(sys.base_prefix):
            continue
        yield from (folder for folder in (path, path.parent) if folder.is_dir())


def _module_locations(name: str, search_path: list[Path]) -> list[str]:
    """Returns a top-level package's folders, or a module's file."""
    spec = PathFinder.find_spec(name, [str(folder) for folder in search_path])
    if spec is None and name not in sys.modules:
        spec = find_spec(name)
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    if spec.has_location:
        return [str(spec.origin)]
    return []
