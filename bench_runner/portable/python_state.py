"""What a model's Python code can read beside its tensors' values: attributes, their contents, and globals."""

from collections import OrderedDict
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_DEEPEST = 4  # as in model.config.loss.weights[0]
_PLAIN = (bool, int, float, str)
_MISSING = object()


class PythonState:
    def __init__(self, model: nn.Module) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}  # each dict or list, with a copy
        self._named: list[tuple[Any, str, Any]] = []  # the namespace, name and value of globals and class attributes
        for module in model.modules():
            self._add(vars(module), _DEEPEST)
        classes = {kind for module in model.modules() for kind in type(module).__mro__[:-1]}
        for kind in classes:
            if not kind.__module__.startswith("torch."):
                self._add_code_of(kind)

    def has_changed(self) -> bool:
        if any(not _is_same(namespace.get(name, _MISSING), value) for namespace, name, value in self._named):
            return True
        return not all(_is_as_before(now, before) for now, before in self._containers.values())

    def restore(self) -> None:
        """The dicts and lists, and so the attributes."""
        for now, before in self._containers.values():
            if _is_as_before(now, before):
                continue
            (plain := _plain_type(now)).clear(now)
            if isinstance(before, list):
                plain.extend(now, before)
            for key, value in before.items() if isinstance(before, dict) else ():
                plain.__setitem__(now, key, value)

    def _add(self, value: Any, depth: int) -> None:
        if not depth or isinstance(value, Tensor | nn.Module | ModuleType | type) or callable(value):
            return
        if not isinstance(value, dict | list | tuple):
            self._add(getattr(value, "__dict__", ()), depth)
        elif id(value) not in self._containers:
            if not isinstance(value, tuple):
                self._containers[id(value)] = value, _copy_of(value)
            for item in _values(value):
                self._add(item, depth - 1)

    def _add_code_of(self, kind: type) -> None:
        self._named += [(vars(kind), name, value) for name, value in vars(kind).items() if isinstance(value, _PLAIN)]
        pending = [one for one in vars(kind).values() if isinstance(one, FunctionType)]
        for function in pending:
            names = function.__code__.co_names
            modules = [one for name in names if isinstance(one := function.__globals__.get(name), ModuleType)]
            for namespace in (function.__globals__, *map(vars, modules)):
                for name in namespace.keys() & names:
                    self._named.append((namespace, name, value := namespace[name]))
                    is_helper = isinstance(value, FunctionType) and value.__module__ == function.__module__
                    if is_helper and value not in pending:
                        pending.append(value)
                    elif isinstance(value, dict | list) or type(value).__module__ in (
                        function.__module__,
                        "argparse",
                        "types",
                    ):
                        self._add(value, _DEEPEST)


def _plain_type(container: Any) -> Any:
    """A subclass's own methods may do anything. One of transformers builds a layer for each item that is read."""
    return next(kind for kind in (OrderedDict, dict, list, tuple) if isinstance(container, kind))


def _copy_of(container: Any) -> Any:
    return dict(_plain_type(container).items(container)) if isinstance(container, dict) else list(_values(container))


def _values(container: Any) -> Iterator[Any]:
    plain = _plain_type(container)
    return iter(plain.values(container) if isinstance(container, dict) else plain.__iter__(container))


def _is_as_before(now: Any, before: Any) -> bool:
    has_same_keys = now.keys() == before.keys() if isinstance(now, dict) else len(now) == len(before)
    return has_same_keys and all(map(_is_same, _values(now), _values(before)))


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(now, _PLAIN) and type(now) is type(before) and now == before)
