"""Carries a module that a script or notebook has in hand to the workers, as a file."""

import hashlib
import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle
import torch
from torch import nn

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError
from bench_runner.models.source_files import is_users


def save_module(module: nn.Module, folder: Path) -> Path:
    """The file is named by its contents. The module is left as it is."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"benchmark takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
        raise UsageError("Give benchmark the module as it was before tracing or compiling, and set `optimize`.")
    try:
        with users_code_by_value():
            content = _dump(module)
    except Exception:
        try:  # Some packages cannot be copied, such as those with compiled parts.
            content = _dump(module)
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
    with Path(path).open("rb") as file:
        sys.path += json.loads(file.readline())
        module: nn.Module = torch.load(io.BytesIO(file.read()), map_location="cpu", weights_only=False)
    return module


def _dump(module: nn.Module) -> bytes:
    torch.save(module, file := io.BytesIO(), pickle_module=cloudpickle)
    return file.getvalue()


def _users_import_folders() -> list[str]:
    return [str(Path(folder).absolute()) for folder in sys.path if is_users("", Path(folder).absolute())]


@contextmanager
def users_code_by_value() -> Iterator[None]:
    """So that the file holds the classes as they are in memory, whatever becomes of their source."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    names = {
        name
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and is_users(name, Path(file))
    }
    own = [
        sys.modules[name]
        for name in names - cloudpickle.list_registry_pickle_by_value()
        if sys.modules[name].__name__ == name
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
