"""Pickles a script's module as it is, with the user's code."""

import dis
import io
import operator
import sys
import threading
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from bench_runner.models import pickled
from bench_runner.models.narrow_pickler import NarrowPickler
from bench_runner.models.sources.script.stand_in import StandIn
from bench_runner.portable.arguments import CallForm

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore)


class _ScriptPickler(NarrowPickler):
    """Also takes a module that holds what no pickle can. Whether it needed that shows when its call is repeated."""

    imported: set[str]  # the names in the import statements of its functions
    offers_imports = False  # `SavedModule.imports` has them, where they enter the signature.

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            steps = dis.get_instructions(obj)
            self.imported.update(step.argval for step in steps if step.opname in ("IMPORT_NAME", "IMPORT_FROM"))
        if isinstance(obj, FunctionType) and "_torchdynamo_orig_callable" in vars(obj):
            return _as_itself(vars(obj)["_torchdynamo_orig_callable"])
        if isinstance(obj, _LOCKS) or _is_output_file(obj):
            return StandIn, ()
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented or isinstance(obj, type | FunctionType | Tensor | nn.Module):
            return reduced
        if type(obj) in self.dispatch_table:
            return NotImplemented
        try:
            return obj.__reduce_ex__(self.proto)
        except (TypeError, NotImplementedError, RuntimeError):
            return _as_itself(None)


def _as_itself(value: object) -> tuple[Any, ...]:
    return operator.getitem, ((value,), 0)


def _is_output_file(value: object) -> bool:
    if not isinstance(value, io.IOBase) or isinstance(value, io.BytesIO | io.StringIO):
        return False
    return value.closed or value.writable()


def save_module(module: nn.Module, form: CallForm, path: Path) -> list[str] | None:
    """Writes a file for `load_saved`. Returns the attributes that the user's code may read, or None for any."""
    return _save((module, form), path)


def save_options(options: dict[str, dict[str, Any]], path: Path) -> None:
    """Writes a file for `load_options`."""
    _save((options,), path)


def _save(parts: tuple[Any, ...], path: Path) -> list[str] | None:
    imports: dict[str, ModuleType] = {}
    value = (*parts, imports)
    base = type("Pickler", (_ScriptPickler,), {"imported": set()})
    assert issubclass(base, _ScriptPickler)
    with pickled.users_code_by_value() as users_modules:
        while True:
            pickler = base.for_value(value, users_modules | {"__main__"}, entry_points=(), is_model=True)
            missing = _named_in(base.imported, users_modules) - imports.keys()
            if not missing:
                break
            imports.update({name: sys.modules[name] for name in sorted(missing)})
        pickled.dump(value, path, pickler)
    if pickler.used.may_read("any other name"):
        return None
    return sorted(pickler.used.names)


def _named_in(imported: set[str], users_modules: set[str]) -> set[str]:
    """Returns the user's modules that these import statements may mean, relative ones too, and their packages."""
    words = {word for name in imported for word in name.split(".")}
    named = {name for name in users_modules if name.rpartition(".")[2] in words}
    return {package for package in users_modules for name in named if f"{name}.".startswith(f"{package}.")}
