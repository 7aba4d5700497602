"""Pickles a model so that it loads with only published packages: your code and ours go into the file."""

import copyreg
import dis
import functools
import importlib.metadata
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from packaging.requirements import Requirement
from torch.nn.utils import parametrize

from bench_runner.models.source_files import is_users
from bench_runner.portable.needs import release_of
from bench_runner.portable.storage import HOME
from bench_runner.status import Unsupported

_STEADY = {"torch", "numpy", "cloudpickle"}  # whose later releases read what earlier ones wrote
_Cached = type(functools.cache(print))


@functools.cache
def _distributions() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


def package_of(module: str) -> str | None:
    top = module.partition(".")[0]
    return None if top in sys.stdlib_module_names else next(iter(_distributions().get(top, ())), None)


@functools.cache
def _refuses_this_torch(package: str | None) -> bool:
    """As msst does. No requirements.txt could install both."""
    wanted = map(Requirement, (package and importlib.metadata.requires(package)) or ())
    return any(
        one.name == "torch" and not one.marker and str(release_of("torch")) not in one.specifier for one in wanted
    )


def _is_copied(name: str, module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    if not (isinstance(file, str) and file.endswith(".py")) or module.__name__ != name:
        return False
    if name.startswith("bench_runner."):  # A package would take its members with it.
        return not name.startswith(HOME) and "__path__" not in vars(module)
    return name != "bench_runner" and (is_users(name, Path(file)) or _refuses_this_torch(package_of(name)))


@contextmanager
def _by_value() -> Iterator[set[str]]:
    own = {name: one for name, one in list(sys.modules.items()) if type(one) is ModuleType and _is_copied(name, one)}
    for module in own.values():
        cloudpickle.register_pickle_by_value(module)
    try:
        yield set(own)
    finally:
        for module in own.values():
            cloudpickle.unregister_pickle_by_value(module)


def _saved_script(script: Any) -> tuple[Any, ...]:
    return torch.jit.load, (io.BytesIO(script.save_to_buffer()),)


def _alias_of(kind: type) -> str | None:
    """A library may keep a class under another name than its own, as torch does with SDPBackend."""
    names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    return None if names.get(kind.__qualname__) is kind else next((n for n, own in names.items() if own is kind), None)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def write(value: Any, file: Path) -> set[str]:
    """For `storage.read`. Returns the packages that reading needs."""
    modules: set[str] = set()

    class WithCode(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, one: Any) -> Any:
            if isinstance(one, CodeType):
                imported = (step.argval for step in dis.get_instructions(one) if step.opname == "IMPORT_NAME")
                modules.update(["python", *(name for name in imported if name in sys.modules)])
            elif isinstance(one, ModuleType):
                modules.add(one.__name__)
                if one.__name__ in copied:  # In two steps, since modules may import each other.
                    return ModuleType, (one.__name__,), {k: v for k, v in vars(one).items() if not k.startswith("__")}
                if type(one) is not ModuleType and sys.modules.get(one.__name__) is one:  # as torch.backends
                    return importlib.import_module, (one.__name__,)
            elif isinstance(one, type | FunctionType | _Cached):
                modules.add(str(one.__module__))
                if isinstance(one, _Cached) and one.__module__ in copied:
                    return _cached, (one.__wrapped__, one.cache_parameters())
                if isinstance(one, type) and one.__module__ not in copied and (alias := _alias_of(one)):
                    return getattr, (sys.modules[one.__module__], alias)
            elif isinstance(one, torch.jit.ScriptModule | torch.jit.ScriptFunction):
                return _saved_script(one)
            elif isinstance(one, torch.nn.Module) and parametrize.is_parametrized(one):  # It refuses by itself.
                return copyreg.__newobj__, (type(one),), vars(one)  # type: ignore[attr-defined]
            reduced = super().reducer_override(one)
            if isinstance(one, FunctionType) and reduced is not NotImplemented:
                reduced[2][1]["__annotations__"] = {}  # which would bring along all that they name
            return reduced

    with _by_value() as copied:
        try:
            torch.save(value, file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=WithCode))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise Unsupported(
                f"The model cannot be saved: {error}. Keep such an object out of its attributes and its code's globals."
            ) from error
    packages = {package_of(name) for name in modules - copied if not name.startswith("bench_runner")}
    needed = {name for name in packages if name} | (modules & {"python"})
    file.with_suffix(".needs").write_text("".join(f"{name}=={release_of(name)}\n" for name in sorted(needed - _STEADY)))
    return needed - {"python"}
