"""Gives a program's output the classes and types that the user's own `forward` returns."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from enum import Enum
from typing import Any

from torch import Tensor

from bench_runner.portable.outputs import members_of

Converter = Callable[[Any], Any]
_DEEPEST = 8


def converter_to(template: Any, depth: int = 0) -> Converter:
    """Returns the function that makes an output like `template`, which is one that the user's code gave.

    It follows the program's output wherever that has another structure, such as a longer list for a larger batch.
    """
    if isinstance(template, Tensor):
        return _tensor_like(template)
    if isinstance(template, Enum):
        kind = type(template)
        return lambda output: kind[output.name] if isinstance(output, Enum) else output
    members = dict(members_of(template))
    if not members or depth >= _DEEPEST:
        return _unchanged
    converters = {key: converter_to(member, depth + 1) for key, member in members.items()}
    if isinstance(template, list | tuple):
        return _sequence_like(template, list(converters.values()))
    if isinstance(template, dict):
        return _dict_like(template, converters)
    return _object_like(template, converters)


def named_converter_to(template: Any) -> Converter:
    """Returns the same for a program that gives a mapping's values under their names, or its only value."""
    convert = converter_to(template)
    names = list(template)

    def from_named(output: Any) -> Any:
        if isinstance(output, Tensor):
            return convert({names[0]: output})
        return convert({name: output[name] for name in names})

    return from_named


def _unchanged(output: Any) -> Any:
    return output


def _tensor_like(template: Tensor) -> Converter:
    dtype = template.dtype
    is_contiguous = not (template.is_sparse or template.is_nested) and template.is_contiguous()

    def convert(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.dtype is not dtype:
            x = x.to(dtype)
        if is_contiguous:  # The caller may take a view of it.
            return x.contiguous()
        return x

    return convert


def _sequence_like(template: list[Any] | tuple[Any, ...], converters: list[Converter]) -> Converter:
    make = getattr(template, "_make", type(template))

    def convert(output: Any) -> Any:
        if not isinstance(output, list | tuple):
            return output
        repeated = converters + converters[-1:] * (len(output) - len(converters))
        return make([convert_item(item) for convert_item, item in zip(repeated, output, strict=False)])

    return convert


def _dict_like(template: dict[Any, Any], converters: Mapping[Any, Converter]) -> Converter:
    kind = type(template)
    attributes = getattr(template, "__dict__", {})
    mirrored = [name for name in attributes if name in converters]  # as the fields of transformers' outputs are
    others = {name: value for name, value in attributes.items() if name not in converters}
    set_item = OrderedDict.__setitem__ if isinstance(template, OrderedDict) else dict.__setitem__

    def convert(output: Any) -> Any:
        if not isinstance(output, dict):
            return output
        items = {key: converters.get(key, _unchanged)(item) for key, item in output.items()}
        if kind is dict:
            return items
        # Not through its constructor, whose arguments are unknown, and which takes transformers a long time.
        made = kind.__new__(kind)
        if isinstance(made, defaultdict):
            made.default_factory = getattr(template, "default_factory", None)
        for key, item in items.items():
            set_item(made, key, item)
        if attributes:
            vars(made).update(others)
            vars(made).update({name: items.get(name) for name in mirrored})
        return made

    return convert


def _object_like(template: Any, converters: Mapping[Any, Converter]) -> Converter:
    empty = _emptied(template)

    def convert(output: Any) -> Any:
        members = dict(members_of(output))
        if not members:
            return output
        made = copy.copy(empty)
        if isinstance(made, MutableMapping):
            made.update({key: converters.get(key, _unchanged)(member) for key, member in members.items()})
            return made
        for name, member in members.items():
            object.__setattr__(made, name, converters.get(name, _unchanged)(member))  # also of a frozen dataclass
        return made

    return convert


def _emptied(template: Any) -> Any:
    """Returns an instance of the template's class that holds nothing of the call that it came from."""
    if isinstance(template, MutableMapping):
        empty = copy.copy(template)
        empty.clear()
        return empty
    return object.__new__(type(template))
