"""Pickles objects together with the user's code, so that they load whatever becomes of its source.

That carries a module from a script or notebook to the workers. An export and a recording use the same pickler, and
narrow what it takes: see `narrow_pickler`.
"""

import hashlib
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch
from torch import nn

from bench_runner.config.pickle_file import import_folders
from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.models.imports.source_files import is_user_file


def dump(value: Any, file: Path | IO[bytes], pickler: type = cloudpickle.Pickler) -> None:
    """Writes the value for `torch.load`. Within `users_code_by_value`, the user's code goes with it."""
    torch.save(value, file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=pickler))


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    dump(value, file)
    return file.getvalue()


def source_file(name: str, module: ModuleType) -> Path | None:
    """Returns the Python file of an entry of `sys.modules`, or None if it has none or is an alias."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if isinstance(file, str) and file.endswith(".py") and vars(module).get("__name__") == name:
        return Path(file)
    return None


def is_users_module(name: str, module: ModuleType) -> bool:
    file = source_file(name, module)
    return file is not None and is_user_file(name, file)


@contextmanager
def users_code_by_value(is_copied: Callable[[str, ModuleType], bool] = is_users_module) -> Iterator[set[str]]:
    """Has pickles hold the classes and functions of some modules as they are in memory. Yields those modules' names."""
    modules = {name: module for name, module in list(sys.modules.items()) if is_copied(name, module)}
    added = [modules[name] for name in modules.keys() - cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield set(modules)
    finally:
        for module in added:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)


def save_module(module: nn.Module, folder: Path) -> Path:
    """Saves a module in a file that is named by its contents. The module is left as it is.

    The file's first line lists the user's import folders, as JSON. The pickle follows.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"benchmark takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
        raise UsageError("Give benchmark the module as it was before tracing or compiling, and set `optimize`.")
    try:
        with users_code_by_value():
            content = dumps(module)
    except Exception:
        try:  # Some packages cannot be copied, such as those with compiled parts.
            content = dumps(module)
        except Exception as error:
            raise UsageError(
                f"The module cannot be pickled: {error}. Remove what holds that, or build it with model=custom."
            ) from None
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.pt"
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(json.dumps(_users_import_folders()).encode() + b"\n")
        file.write(content)
    return path


def load_module(path: str) -> nn.Module:
    """Loads a file of `save_module`."""
    sys.path += import_folders(Path(path))
    with Path(path).open("rb") as file:
        file.readline()
        module: nn.Module = torch.load(io.BytesIO(file.read()), map_location="cpu", weights_only=False)
    return module


def _users_import_folders() -> list[str]:
    return [str(Path(folder).absolute()) for folder in sys.path if is_user_file("", Path(folder).absolute())]
