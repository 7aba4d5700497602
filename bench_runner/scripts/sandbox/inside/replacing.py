"""Puts functions of ours in the place of built-in ones."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

Function = Callable[..., Any]

_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _BuiltIn:
    """A function that, like a built-in one, does not become a method when a class holds it."""

    __name__: str

    def __init__(self, original: Function, function: Function) -> None:
        functools.update_wrapper(self, original)
        self._function = function

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


def replace_everywhere(replacements: Mapping[Function, Function]) -> None:
    """Replaces each function in all modules that have imported it, but the sandbox's own."""
    by_id = {}
    for original, function in replacements.items():
        by_id[id(original)] = _BuiltIn(original, function)
        for able in _ABILITIES:
            if original in able:
                able.add(by_id[id(original)])
    holders: list[object] = [module for name, module in sys.modules.items() if not name.startswith(f"{__package__}.")]
    for name in ("pathlib", "glob"):  # Their classes hold some, in some versions of Python.
        if name in sys.modules:
            holders += [value for value in vars(sys.modules[name]).values() if isinstance(value, type)]
    for holder in holders:
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if id(function) in by_id:
                setattr(holder, name, by_id[id(function)])
