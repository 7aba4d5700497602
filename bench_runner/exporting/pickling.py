"""Pickles a model so that it loads with only published packages: your code and ours go into the file."""

import copyreg
import dis
import functools
import importlib.metadata
import io
import sys
import tempfile
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from packaging.requirements import Requirement
from torch.nn.utils import parametrize

from bench_runner.core.archives import drop_members
from bench_runner.exporting.used_code import UsedNames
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
    with tempfile.NamedTemporaryFile() as file:
        script.save(file.name)
        drop_members(Path(file.name), ".debug_pkl")
        return torch.jit.load, (io.BytesIO(Path(file.name).read_bytes()),)


def _alias_of(kind: type) -> str | None:
    """A library may keep a class under another name than its own, as torch does with SDPBackend."""
    names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
    return None if names.get(kind.__qualname__) is kind else next((n for n, own in names.items() if own is kind), None)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _WithCode(cloudpickle.Pickler):  # type: ignore[misc]
    """A subclass gives it these."""

    copied: set[str]
    used: UsedNames
    modules: set[str]  # that it has referred to
    is_model: bool  # Other values are handed to the user whole.

    def reducer_override(self, one: Any) -> Any:
        if isinstance(one, CodeType):
            imported = (step.argval for step in dis.get_instructions(one) if step.opname == "IMPORT_NAME")
            self.modules.update(["python", *(name for name in imported if name in sys.modules)])
            self.used.add(one)
            return self.dispatch_table[CodeType](one.replace(co_filename=Path(one.co_filename).name))
        if isinstance(one, ModuleType):
            return self._module(one)
        if isinstance(one, type | FunctionType | _Cached):
            return self._definition(one)
        if isinstance(one, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _saved_script(one)
        if isinstance(one, torch.nn.Module) and parametrize.is_parametrized(one):  # It refuses by itself.
            return copyreg.__newobj__, (type(one),), vars(one)  # type: ignore[attr-defined]
        is_settings = isinstance(one, Namespace | SimpleNamespace) or type(one).__name__.endswith("Config")
        if self.is_model and (is_settings or isinstance(one, torch.nn.Module) or type(one).__module__ in self.copied):
            reduced = one.__reduce_ex__(self.proto)
            if isinstance(reduced, tuple) and len(reduced) > 2 and type(reduced[2]) is dict:
                return *reduced[:2], self.used.of_instance(one, reduced[2]), *reduced[3:]
        return NotImplemented

    def _module(self, one: ModuleType) -> Any:
        self.modules.add(one.__name__)
        if one.__name__ in self.copied:  # In two steps, since modules may import each other.
            return ModuleType, (one.__name__,), self.used.of_module(one)
        if type(one) is not ModuleType and sys.modules.get(one.__name__) is one:  # as torch.backends
            return importlib.import_module, (one.__name__,)
        return NotImplemented

    def _definition(self, one: Any) -> Any:
        self.modules.add(str(one.__module__))
        if isinstance(one, _Cached) and one.__module__ in self.copied:
            return _cached, (one.__wrapped__, one.cache_parameters())
        if isinstance(one, type) and one.__module__ not in self.copied and (alias := _alias_of(one)):
            return getattr, (sys.modules[one.__module__], alias)
        reduced = super().reducer_override(one)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        members, slots = reduced[2]
        if isinstance(one, FunctionType):
            self.used.add(one.__code__)
            slots["__annotations__"] = {}  # which would bring along all that they name
            slots["__globals__"] = self.used.without_secrets(slots["__globals__"])
            for namespace in (reduced[1][1], slots["__globals__"]):
                namespace.pop("__path__", None)
                if "__file__" in namespace:
                    namespace["__file__"] = Path(namespace["__file__"]).name
        elif self.is_model and one.__module__ in self.copied:
            members = self.used.of_class(one, members)
        return *reduced[:2], (members, slots), *reduced[3:]


def write(value: Any, file: Path, entry_points: Collection[str] = ()) -> set[str]:
    """For `storage.read`. Returns the packages that reading needs. `entry_points` are a model's methods to keep."""
    with _by_value() as copied:
        used, modules = UsedNames(copied, entry_points), set[str]()
        given = {"copied": copied, "used": used, "modules": modules, "is_model": isinstance(value, torch.nn.Module)}
        pickler = type("Pickler", (_WithCode,), given)
        try:
            _find_used_names(value, pickler, used)
            torch.save(value, file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=pickler))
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


def _find_used_names(value: Any, pickler: type, used: UsedNames) -> None:
    """Each pass takes in the code that the last one's names lead to."""

    class WithoutTensors(pickler):  # type: ignore[misc]
        def persistent_id(self, one: Any) -> int | None:
            return 0 if isinstance(one, torch.storage.TypedStorage | torch.UntypedStorage) else None

    count = 0
    while count < len(used.names):
        count = len(used.names)
        WithoutTensors(io.BytesIO(), protocol=2).dump(value)
