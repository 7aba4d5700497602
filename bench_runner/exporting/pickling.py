"""Pickles a model so that it loads with only published packages: the user's code and ours go into the file.

It narrows the pickler of `models.pickled`, since an export is shared: paths, and code that no call reaches, stay out.
"""

import copyreg
import dis
import functools
import importlib.metadata
import io
import sys
import tempfile
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from packaging.requirements import Requirement
from torch.nn.utils import parametrize

from bench_runner.core.archives import drop_members
from bench_runner.exporting.used_code import UsedNames
from bench_runner.models import pickled
from bench_runner.models.imports.source_files import is_user_file
from bench_runner.portable.needs import release_of
from bench_runner.portable.storage import HOME
from bench_runner.status import Unsupported

_STEADY = {"torch", "numpy", "cloudpickle"}  # whose later releases read what earlier ones wrote
_Cached = type(functools.cache(print))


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
    file = pickled.source_file(name, module)
    if file is None:
        return False
    if name.startswith("bench_runner."):  # A package would take its members with it.
        return not name.startswith(HOME) and "__path__" not in vars(module)
    return is_user_file(name, file) or _refuses_this_torch(package_of(name))


def _saved_script(script: Any) -> tuple[Any, ...]:
    """Reduces TorchScript to its archive, without the source files and their paths."""
    with tempfile.NamedTemporaryFile() as file:
        script.save(file.name)
        drop_members(Path(file.name), ".debug_pkl")
        return torch.jit.load, (io.BytesIO(Path(file.name).read_bytes()),)


def _alias_of(kind: type) -> str | None:
    """Returns the name that a class's module keeps it under, if that is not its own, as with torch's SDPBackend."""
    names = {}
    if kind.__module__ in sys.modules:
        names = vars(sys.modules[kind.__module__])
    if names.get(kind.__qualname__) is kind:
        return None
    return next((name for name, value in names.items() if value is kind), None)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _NarrowPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes only the code and data that a call can reach. torch makes the instance, so a subclass holds its state."""

    copied: set[str]  # the modules whose code goes into the file
    used: UsedNames
    modules: set[str]  # that it has referred to
    is_model: bool  # Other values are handed to the user whole.

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            imported = (step.argval for step in dis.get_instructions(obj) if step.opname == "IMPORT_NAME")
            self.modules.update(["python", *(name for name in imported if name in sys.modules)])
            self.used.add(obj)
            return self.dispatch_table[CodeType](obj.replace(co_filename=Path(obj.co_filename).name))
        if isinstance(obj, ModuleType):
            return self._module(obj)
        if isinstance(obj, type | FunctionType | _Cached):
            return self._definition(obj)
        if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _saved_script(obj)
        if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):  # It refuses by itself.
            return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
        is_settings = isinstance(obj, Namespace | SimpleNamespace) or type(obj).__name__.endswith("Config")
        if self.is_model and (is_settings or isinstance(obj, torch.nn.Module) or type(obj).__module__ in self.copied):
            reduced = obj.__reduce_ex__(self.proto)
            if isinstance(reduced, tuple) and len(reduced) > 2 and type(reduced[2]) is dict:
                return *reduced[:2], self.used.of_instance(obj, reduced[2]), *reduced[3:]
        return NotImplemented

    def _module(self, obj: ModuleType) -> Any:
        self.modules.add(obj.__name__)
        if obj.__name__ in self.copied:  # In two steps, since modules may import each other.
            return ModuleType, (obj.__name__,), self.used.of_module(obj)
        if type(obj) is not ModuleType and sys.modules.get(obj.__name__) is obj:  # as torch.backends
            return importlib.import_module, (obj.__name__,)
        return NotImplemented

    def _definition(self, obj: Any) -> Any:
        self.modules.add(str(obj.__module__))
        if isinstance(obj, _Cached) and obj.__module__ in self.copied:
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, type) and obj.__module__ not in self.copied:
            alias = _alias_of(obj)
            if alias:
                return getattr, (sys.modules[obj.__module__], alias)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        members, slots = reduced[2]
        if isinstance(obj, FunctionType):
            self.used.add(obj.__code__)
            slots["__annotations__"] = {}  # which would bring along all that they name
            slots["__globals__"] = self.used.without_secrets(slots["__globals__"])
            shared_globals = reduced[1][1]
            shared_globals.pop("__name__", None)  # torch.compile would import that module, and read its globals.
            for namespace in (shared_globals, slots["__globals__"]):
                namespace.pop("__path__", None)
                if "__file__" in namespace:
                    namespace["__file__"] = Path(namespace["__file__"]).name
        elif self.is_model and obj.__module__ in self.copied:
            members = self.used.of_class(obj, members)
        return *reduced[:2], (members, slots), *reduced[3:]


def write(value: Any, file: Path, entry_points: Collection[str] = ()) -> set[str]:
    """Writes a file for `storage.read`, and returns the packages that reading it needs.

    `entry_points` are a model's methods to keep.
    """
    modules: set[str] = set()
    with pickled.users_code_by_value(_is_copied) as copied:
        used = UsedNames(copied, entry_points)
        state = {"copied": copied, "used": used, "modules": modules, "is_model": isinstance(value, torch.nn.Module)}
        pickler = type("Pickler", (_NarrowPickler,), state)
        try:
            _find_used_names(value, pickler, used)
            pickled.dump(value, file, pickler)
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
    """Pickles the value without its tensors until `used` stops growing. Each pass takes in the code that it names."""

    class WithoutTensors(pickler):  # type: ignore[misc]
        def persistent_id(self, obj: Any) -> int | None:
            if isinstance(obj, torch.storage.TypedStorage | torch.UntypedStorage):
                return 0
            return None

    count = 0
    while count < len(used.names):
        count = len(used.names)
        WithoutTensors(io.BytesIO(), protocol=2).dump(value)
