"""Pickles a model with only the code and data of the user's that a call can reach, and without paths.

An export is shared, and a recording must not depend on the rest of its script.
"""

import copyreg
import dis
import functools
import importlib
import importlib.util
import io
import sys
import tempfile
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Self

import cloudpickle
import torch
from torch.nn.utils import parametrize

from bench_runner.core.archives import drop_members
from bench_runner.models.used_code import UsedNames
from bench_runner.portable import saved_imports

_Cached = type(functools.cache(print))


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


def is_importable(definition: Any) -> bool:
    """Returns whether the module of a class or a function holds it under its name. One from a pickle is not held."""
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def is_from_a_pickle(module: ModuleType) -> bool:
    """A library's compiled submodule has no spec either, but its package has one."""
    if type(module) is not ModuleType or module.__spec__ or module.__name__ == "__main__":
        return False
    package = sys.modules.get(module.__name__.partition(".")[0])
    return sys.modules.get(module.__name__) is not module or getattr(package, "__spec__", None) is None


def _imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """Yields the names of the modules that the code's import statements may load, and of their packages."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (f"{name}.{member}" for member in members.argval or ())
                while name:
                    yield name
                    name = name.rpartition(".")[0]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imported_by(constant, package)


class _Offered(dict[str, ModuleType]):
    """The user's modules that a function imports when it runs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_imports.offer, (dict(self),)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class NarrowPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes only the code and data that a call can reach. torch makes the instance, so a subclass holds its state."""

    copied: set[str]  # the modules whose code goes into the file
    used: UsedNames
    modules: set[str]  # that it has referred to
    is_model: bool  # Other values are handed to the user whole.
    offers_imports = True

    @classmethod
    def for_value(cls, value: Any, copied: set[str], entry_points: Collection[str], is_model: bool) -> type[Self]:
        """Returns the subclass that pickles this value. `entry_points` are a model's methods to keep."""
        used = UsedNames(copied, entry_points)
        state = {"copied": copied, "used": used, "modules": set(), "is_model": is_model}
        pickler = type("Pickler", (cls,), state)
        _find_used_names(value, pickler, used)
        return pickler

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
        if obj.__name__ in self.copied or is_from_a_pickle(obj):  # In two steps, since modules may import each other.
            return ModuleType, (obj.__name__,), self.used.of_module(obj)
        self.modules.add(obj.__name__)
        if type(obj) is not ModuleType and sys.modules.get(obj.__name__) is obj:  # as torch.backends
            return importlib.import_module, (obj.__name__,)
        return NotImplemented

    def _users_imports(self, function: FunctionType) -> _Offered:
        offered = _Offered()
        for name in _imported_by(function.__code__, function.__globals__.get("__package__")):
            if name in self.copied and not name.startswith("bench_runner"):
                offered[name] = sys.modules[name]
        return offered

    def _definition(self, obj: Any) -> Any:
        if obj.__module__ in sys.modules:
            self.modules.add(obj.__module__)
        if isinstance(obj, _Cached) and (obj.__module__ in self.copied or not is_importable(obj)):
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
            offered = self._users_imports(obj)
            if offered and self.offers_imports:
                slots["__globals__"] = slots["__globals__"] | {"__offered__": offered}
            shared_globals = reduced[1][1]
            shared_globals.pop("__name__", None)  # torch.compile would import that module, and read its globals.
            for namespace in (shared_globals, slots["__globals__"]):
                namespace.pop("__path__", None)
                if "__file__" in namespace:
                    namespace["__file__"] = Path(namespace["__file__"]).name
        elif self.is_model and obj.__module__ in self.copied:
            members = self.used.of_class(obj, members)
        return *reduced[:2], (members, slots), *reduced[3:]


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
