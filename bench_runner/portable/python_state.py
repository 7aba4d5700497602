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
    """A record of that state, which can tell whether it has changed and put it back."""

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
        """Puts back the contents of the dicts and lists, and so the modules' attributes."""
        for now, before in self._containers.values():
            if _is_as_before(now, before):
                continue
            plain = _plain_type(now)
            plain.clear(now)
            if isinstance(before, list):
                plain.extend(now, before)
            else:
                for key, value in before.items():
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
        """Records a class's attributes, and the globals that its methods and their helper functions name."""
        self._named += [(vars(kind), name, value) for name, value in vars(kind).items() if isinstance(value, _PLAIN)]
        functions = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
        for function in functions:  # The list grows as helpers are found.
            for namespace, name in _globals_named_by(function):
                value = namespace[name]
                self._named.append((namespace, name, value))
                is_helper = isinstance(value, FunctionType) and value.__module__ == function.__module__
                is_settings = type(value).__module__ in (function.__module__, "argparse", "types")
                if is_helper and value not in functions:
                    functions.append(value)
                elif is_settings or isinstance(value, dict | list):
                    self._add(value, _DEEPEST)


def _globals_named_by(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each namespace and name that the function may read: of its own module, and of the modules that it names."""
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    namespaces = [vars(value) for value in values if isinstance(value, ModuleType)]
    for namespace in (function.__globals__, *namespaces):
        for name in namespace.keys() & names:
            yield namespace, name


def _plain_type(container: Any) -> Any:
    """The built-in type to read a container through.

    A subclass's methods may do anything: one of transformers builds a layer for each item that is read.
    """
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
