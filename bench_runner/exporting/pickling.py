"""Pickles a model so that it loads with only published packages: the user's code and ours go into the file."""

import functools
import importlib.metadata
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from packaging.requirements import Requirement

from bench_runner.models import pickled
from bench_runner.models.imports.source_files import is_user_file
from bench_runner.models.narrow_pickler import NarrowPickler, is_from_a_pickle
from bench_runner.portable.needs import release_of
from bench_runner.portable.storage import HOME
from bench_runner.status import Unsupported

_STEADY = {"torch", "numpy", "cloudpickle"}  # whose later releases read what earlier ones wrote


@functools.cache
def _distributions() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


def package_of(module: str) -> str | None:
    """Returns the installed package that a module belongs to, or None for the standard library's or the user's."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return None
    return next(iter(_distributions().get(top, ())), None)


@functools.cache
def _refuses_this_torch(package: str | None) -> bool:
    """Whether the package demands another torch, as msst does. No requirements.txt could install both."""
    if not package:
        return False
    requirements = map(Requirement, importlib.metadata.requires(package) or ())
    on_torch = (wanted for wanted in requirements if wanted.name == "torch" and not wanted.marker)
    return any(str(release_of("torch")) not in wanted.specifier for wanted in on_torch)


def _is_copied(name: str, module: ModuleType) -> bool:
    """Whether the module's code goes into the file, since the export's user cannot install it."""
    if type(module) is not ModuleType or name == "bench_runner":
        return False
    if is_from_a_pickle(module):  # as the modules are that a recorded one imports when it runs
        return module.__name__ == name
    file = pickled.source_file(name, module)
    if file is None:
        return False
    if name.startswith("bench_runner."):  # A package would take its members with it.
        return not name.startswith(HOME) and "__path__" not in vars(module)
    return is_user_file(name, file) or _refuses_this_torch(package_of(name))


def write(value: Any, file: Path, entry_points: Collection[str] = ()) -> set[str]:
    """Writes a file for `storage.read`, and returns the packages that reading it needs.

    `entry_points` are a model's methods to keep.
    """
    with pickled.users_code_by_value(_is_copied) as copied:
        try:
            pickler = NarrowPickler.for_value(value, copied, entry_points, is_model=isinstance(value, torch.nn.Module))
            pickled.dump(value, file, pickler)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise Unsupported(
                f"The model cannot be saved: {error}. Keep such an object out of its attributes and its code's globals."
            ) from error
    modules = pickler.modules
    packages = {package_of(name) for name in modules - copied if not name.startswith("bench_runner")}
    needed = {name for name in packages if name} | (modules & {"python"})
    file.with_suffix(".needs").write_text("".join(f"{name}=={release_of(name)}\n" for name in sorted(needed - _STEADY)))
    return needed - {"python"}
