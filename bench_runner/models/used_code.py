"""Decides what of the user's code and data a pickled model needs. The rest may be private, and stays out."""

import inspect
import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

_SECRET = re.compile(r"(?<![a-z])(token|secret|passw(or)?d|(api|access|private)_?key|credentials?|auth)(?![a-z])", re.I)
_OF_A_TOKENIZER = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|boi|eoi|image|audio|video)_token")
_CALLED_BY_US = ("forward", "valid_length")
_LOOKS_UP_ANY_NAME = {"getattr", "hasattr", "vars", "globals", "__dict__", "asdict", "eval"}
_ONLY_FOR_MAKING = ("__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__dataclass_fields__", "__doc__")


class UsedNames:
    """The names in the code that a call can reach. It grows while a model is pickled, until it is whole."""

    def __init__(self, copied: Collection[str], entry_points: Collection[str]) -> None:
        """`copied` are the modules whose code goes into the file."""
        self._copied = copied
        self.names = {*_CALLED_BY_US, *entry_points}

    def add(self, code: CodeType) -> None:
        self.names |= set(code.co_names) - {"__init__"}
        self.names |= {value for value in code.co_consts if isinstance(value, str) and value.isidentifier()}

    def of_module(self, module: ModuleType) -> dict[str, Any]:
        """Returns the globals of a module that go into the file."""
        names = [name for name in vars(module) if not name.startswith("__") and self.may_read(name)]
        return self.without_secrets({name: vars(module)[name] for name in names})

    def of_class(self, kind: type, members: dict[str, Any]) -> dict[str, Any]:
        """Returns the members of a class that go into the file.

        A class that the model makes instances of stays whole, since those may be returned.
        """
        may_be_copied = bool({"replace", "__class__"} & self.names) and not issubclass(kind, nn.Module)
        is_made = kind.__name__ in self.names or may_be_copied
        libraries = [base for base in kind.__mro__[:-1] if base.__module__ not in self._copied]
        if is_made or (libraries and not issubclass(kind, nn.Module)):
            return self.without_secrets(members)

        def is_used(name: str, value: Any) -> bool:
            if name in _ONLY_FOR_MAKING:
                return False
            is_called_by_a_library = name.startswith("__") or any(hasattr(base, name) for base in libraries)
            return is_called_by_a_library or self.may_read(name) or not _is_code_or_text(value, libraries)

        return self.without_secrets({name: value for name, value in members.items() if is_used(name, value)})

    def of_instance(self, instance: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """Returns the attributes that go into the file. Only text that no library could read is left out."""
        bases = [base for base in type(instance).__mro__[:-1] if base not in (nn.Module, Namespace, SimpleNamespace)]
        if all(base.__module__ in self._copied for base in bases):
            attributes = {
                name: value for name, value in attributes.items() if self.may_read(name) or not _is_text(value)
            }
        return self.without_secrets(attributes)

    def without_secrets(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        """Returns the mapping with empty credentials and paths without folders, unless code names those."""
        changed: dict[Any, Any] = {}
        for key, value in mapping.items():
            if type(value) is dict or (isinstance(value, dict) and key in ("_hparams", "_hparams_initial")):
                cleaned = self.without_secrets(value)
                if cleaned is not value:
                    changed[key] = type(value)(cleaned)
            elif _is_text(value) and isinstance(key, str) and key not in self.names:
                if _SECRET.search(key) and not _OF_A_TOKENIZER.fullmatch(key):
                    changed[key] = ""
                elif not isinstance(value, bytes) and Path(value).is_absolute():
                    changed[key] = Path(value).name
        changed = {key: value for key, value in changed.items() if value is not mapping[key]}
        if changed:
            return dict(mapping) | changed
        return mapping

    def may_read(self, name: str) -> bool:
        return name in self.names or bool(_LOOKS_UP_ANY_NAME & self.names)


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes | PurePath)


def _is_code_or_text(value: Any, libraries: list[type]) -> bool:
    """Whether a class's member could be left out. A library other than torch may read any of its texts."""
    if inspect.isroutine(value) or isinstance(value, FunctionType | property):
        return True
    return _is_text(value) and all(base is nn.Module for base in libraries)
