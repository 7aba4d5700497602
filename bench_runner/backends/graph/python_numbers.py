"""Lets `len`, `int`, `float` and `math.sqrt` pass a symbolic size on, in the model's own code.

Python's own must return a plain number, which fixes the axis at its traced size.
"""

import builtins
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_LIBRARIES = ("torch", "numpy", "sympy", "einops", "typing_extensions")
_SIZES = (torch.SymInt, torch.SymFloat)


class _StandsForType(type):
    """The type of a class that is as much like `int` or `float` as can be, but for how it converts a size."""

    plain: type
    convert_size: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], _SIZES):
            return cls.convert_size(args[0])
        return cls.plain(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.plain) or (cls.plain is int and isinstance(value, torch.SymInt))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)


def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dim():
        return value.shape[0]
    return len(value)


def _sqrt(value: Any) -> Any:
    if isinstance(value, _SIZES):
        return torch.sym_float(value) ** 0.5
    return math.sqrt(value)


_STAND_INS = {
    "len": (len, _len),
    "int": (int, _StandsForType("int", (int,), {"plain": int, "convert_size": torch.sym_int})),
    "float": (float, _StandsForType("float", (float,), {"plain": float, "convert_size": torch.sym_float})),
    "sqrt": (math.sqrt, _sqrt),
    "math": (math, SimpleNamespace(**vars(math) | {"sqrt": _sqrt})),
}


class ModelCode:
    """The modules of Python whose code a model runs, but for torch, the standard library and the like."""

    def __init__(self) -> None:
        self._namespaces: dict[int, dict[str, Any]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a real call, which shows what those modules are."""

        def note(frame: FrameType, *_: Any) -> None:
            self._namespaces[id(frame.f_globals)] = frame.f_globals

        before = sys.getprofile()
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(before)

    @contextmanager
    def keeping_sizes(self) -> Iterator[None]:
        added = []
        replaced = []
        for names in filter(_is_the_models, self._namespaces.values()):
            for name, (original, stand_in) in _STAND_INS.items():
                if names.get(name) is original:
                    replaced.append((names, name, original))
                    names[name] = stand_in
                elif name not in names and hasattr(builtins, name):
                    added.append((names, name))
                    names[name] = stand_in
        try:
            yield
        finally:
            for names, name in added:
                del names[name]
            for names, name, original in replaced:
                names[name] = original


def _is_the_models(names: dict[str, Any]) -> bool:
    module = str(names.get("__name__"))
    package = module.partition(".")[0]
    if package == "bench_runner":
        return module.startswith("bench_runner.models.nets.")
    return package not in (*_LIBRARIES, *sys.stdlib_module_names)
