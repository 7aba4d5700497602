"""Hashes a recorded module by what it computes with. A pickle's bytes also hold addresses, ids and paths."""

import copyreg
import hashlib
import io
import zipfile
from collections.abc import Collection, Iterable, Mapping
from operator import methodcaller
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from bench_runner.core.privacy import without_paths
from bench_runner.models.narrow_pickler import is_from_a_pickle, is_importable
from bench_runner.models.state import bytes_of

_PLAIN = (type(None), bool, int, float, complex, bytes, type(Ellipsis))
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NO_CONTENT = frozenset(
    {"name_or_path", "_name_or_path", "__module__", "__doc__", "__firstlineno__", "__dict__", "__weakref__"}
    | {"__slotnames__", "_abc_impl", "__static_attributes__", "__file__", "__annotations__"}
)


def digest_of_content(value: object, read_names: Collection[str] | None) -> str:
    """Returns the digest of a value that was loaded from a pickle with the user's code.

    `read_names` are the attributes that this code may read, or None for any. The rest, such as a time, do not count.
    """
    hasher = _Hasher(read_names)
    hasher.add(value)
    return hasher.digest.hexdigest()


class _Hasher:
    def __init__(self, read_names: Collection[str] | None) -> None:
        self.digest = hashlib.sha256()
        self._read_names = read_names
        self._seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no other takes its id.

    def _write(self, *words: object) -> None:
        self.digest.update(repr(words).encode(errors="backslashreplace"))

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._write(value)
        elif kind is str or isinstance(value, PurePath):
            self._write(without_paths(str(value)))
        elif kind in (tuple, list) and id(value) not in self._seen:
            self._add_sequence(value)
        elif id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add_object(value)

    def _add_sequence(self, values: list[Any] | tuple[Any, ...]) -> None:
        if isinstance(values, list):
            self._seen[id(values)] = (len(self._seen), values)
        self._write(type(values).__name__, len(values))
        for value in values:
            self.add(value)

    def _add_object(self, value: Any) -> None:
        self._write(type(value).__name__)
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            self._write(value.shape, str(value.dtype))
            self.digest.update(value.tobytes())
        elif type(value) is dict:
            self._add_mapping(value)
        elif isinstance(value, set | frozenset):
            self._write(sorted(map(self._digest_of_member, value)))
        elif isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            self._add_archive(value.save_to_buffer(_extra_files={}))
        elif isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, ModuleType):
            self._write(value.__name__)
            if is_from_a_pickle(value):
                self._add_mapping(vars(value))
        elif isinstance(value, type | FunctionType):
            self._add_definition(value)
        else:
            self.add(_parts_of(value))

    def _add_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return
        self._write(tuple(tensor.shape), str(tensor.dtype), isinstance(tensor, nn.Parameter) and tensor.requires_grad)
        self.digest.update(bytes_of(tensor))

    def _add_archive(self, content: bytes) -> None:
        """Takes TorchScript's code and tensors, without its source files' paths and its random id."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in sorted(archive.namelist()):
                if not name.endswith((".debug_pkl", "serialization_id")):
                    self.digest.update(archive.read(name))

    def _add_mapping(self, mapping: Mapping[Any, Any]) -> None:
        keys = list(mapping)
        if all(isinstance(key, str) for key in keys):  # Their order may come from a set, and so differ in each run.
            keys = sorted(set(keys) - _NO_CONTENT)
        self._write(len(keys))
        for key in keys:
            self.add(key)
            self.add(mapping[key])

    def _digest_of_member(self, member: object) -> str:
        hasher = _Hasher(self._read_names)
        if not isinstance(member, (str, *_PLAIN)):  # It may refer to what holds it.
            hasher._seen = dict(self._seen)
        hasher.add(member)
        return hasher.digest.hexdigest()

    def _add_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.fx.GraphModule):  # Its code says all that its graph does.
            self.add([module.code, module._modules, module._parameters, module._buffers])
            return
        self.add(type(module))
        self._write(list(module._modules))
        attributes = dict(vars(module))
        is_all_the_users = not any(map(is_importable, type(module).__mro__[:-2]))
        if is_all_the_users and self._read_names is not None:
            names = {*_OF_EVERY_MODULE, *self._read_names}
            attributes = {name: value for name, value in attributes.items() if name in names}
        for name in attributes:
            if name in _OF_EVERY_MODULE and "hooks" in name:  # Their keys count all the hooks of the process.
                attributes[name] = _values_of(attributes[name])
        self._add_mapping(attributes)

    def _add_definition(self, definition: type | FunctionType) -> None:
        self._write(definition.__qualname__)
        if is_importable(definition) or (isinstance(definition, type) and definition.__module__ == "builtins"):
            self._write(definition.__module__)
        elif isinstance(definition, type):
            self.add(definition.__bases__)
            self._add_mapping(vars(definition))
        else:
            names = _names_in(definition.__code__)
            self.add((definition.__code__, definition.__defaults__, definition.__kwdefaults__, definition.__closure__))
            self._add_mapping({name: value for name, value in definition.__globals__.items() if name in names})


def _values_of(hooks: object) -> object:
    if isinstance(hooks, Mapping):
        return list(hooks.values())
    return hooks


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _parts_of(value: Any) -> Iterable[object]:
    """Returns what makes up any other object: for most, what a pickle of it would hold."""
    if isinstance(value, CodeType):
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, arguments
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, Mapping) and not hasattr(value, "__dict__"):
        return (dict(value),)
    try:
        if isinstance(value, CellType):
            return (value.cell_contents,)
        if (callable(value) and hasattr(value, "__wrapped__")) or isinstance(value, classmethod):
            return (value.__wrapped__,)
        reduce = copyreg.dispatch_table.get(type(value), methodcaller("__reduce_ex__", 2))
        reduced: str | tuple[Any, ...] = reduce(value)
    except Exception:  # Only its type is known then.
        return ()
    if isinstance(reduced, str):
        return (reduced,)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])
