"""Puts a model's output together from the values that a graph computes."""

import copy
import copyreg
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench_runner.portable.assumptions import Assumption, check_all
from bench_runner.portable.plain_form import Layout, PlainForm

COMPUTED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
CONSTANTS = (type(None), bool, int, float, str)
Builder = Callable[[Sequence[Any]], Any]  # makes a part of the output from the graph's values


class _NotPlain(Exception):
    """The output holds an object that needs more than its members to be made."""


@dataclass(frozen=True)
class OutputForm:
    """The structure of a model's output. A graph returns the output's values, and then one for each assumption."""

    skeleton: Any  # the output, with an empty tensor in each value's stead
    slots: dict[int, Tensor]  # those, by the value's place
    assumptions: tuple[Assumption, ...]
    is_returned_whole: bool  # The program returns just what the model does.

    def rebuild(self, values: Sequence[Any]) -> Any:
        check_all(self.assumptions, values)
        return self._build(values)

    def around(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a graph module so that it checks its assumptions, and returns what the model does."""
        if self.is_returned_whole:
            return program
        return lambda *inputs: self.rebuild([x for x in tree_leaves(program(*inputs)) if isinstance(x, COMPUTED)])

    def plain(self) -> PlainForm | None:
        """Returns the form as dicts, lists and tuples. None if the output holds other objects."""
        try:
            return PlainForm(_layout(self.skeleton, self._places()), self.assumptions)
        except (_NotPlain, RecursionError):
            return None

    def _places(self) -> dict[int, int]:
        return {id(slot): place for place, slot in self.slots.items()}

    @cached_property
    def _build(self) -> Builder:
        """A deep copy takes tens of microseconds, so it is left for the outputs that need it."""
        try:
            return _builder(self.skeleton, self._places(), seen={})
        except _NotPlain:
            skeleton = self.skeleton
            slots = self.slots
            return lambda values: copy.deepcopy(skeleton, {id(slot): values[place] for place, slot in slots.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.skeleton, self.slots, self.assumptions, self.is_returned_whole)


def _builder(member: Any, places: Mapping[int, int], seen: dict[int, Any]) -> Builder:
    """Returns the function that makes a new `member`. `seen` are the containers met so far, by their ids."""
    if id(member) in places:
        return itemgetter(places[id(member)])
    kind = type(member)
    if kind in CONSTANTS:
        return lambda _: member
    if id(member) in seen and kind is not tuple:  # Its two uses must stay one object.
        raise _NotPlain
    seen[id(member)] = member
    if kind in (tuple, list):
        builders = [_builder(item, places, seen) for item in member]
        return lambda values: kind([build(values) for build in builders])
    if kind is dict and all(type(key) in CONSTANTS for key in member):
        by_key = [(key, _builder(item, places, seen)) for key, item in member.items()]
        return lambda values: {key: build(values) for key, build in by_key}
    return _object_builder(member, places, seen)


def _object_builder(member: Any, places: Mapping[int, int], seen: dict[int, Any]) -> Builder:
    """Returns the function that makes a named tuple, or a dataclass such as transformers' `ModelOutput`."""
    kind = type(member)
    if isinstance(member, tuple) and hasattr(kind, "_make") and not hasattr(member, "__dict__"):
        build_fields = _builder(tuple(member), places, seen)
        return lambda values: tuple.__new__(kind, build_fields(values))
    has_own_copy = hasattr(kind, "__deepcopy__") or hasattr(kind, "__setstate__") or kind in copyreg.dispatch_table
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    base: Any = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections"))
    if (
        not dataclasses.is_dataclass(kind)
        or has_own_copy
        or has_slots
        or not (base is object or isinstance(member, dict))
    ):
        raise _NotPlain
    build_attributes = _builder(dict(vars(member)), places, seen)
    items = []
    if isinstance(member, dict):
        items = [(key, _builder(item, places, seen)) for key, item in member.items()]

    def build(values: Sequence[Any]) -> Any:
        made = base.__new__(kind)
        vars(made).update(build_attributes(values))
        for key, build_item in items:
            base.__setitem__(made, key, build_item(values))
        return made

    return build


def _layout(member: Any, places: Mapping[int, int]) -> Layout:
    if id(member) in places:
        return ["value", places[id(member)]]
    if type(member) in CONSTANTS:
        return ["constant", member]
    if isinstance(member, tuple):
        return ["tuple", [_layout(item, places) for item in member]]
    if isinstance(member, list):
        return ["list", [_layout(item, places) for item in member]]
    if dataclasses.is_dataclass(member) and not isinstance(member, Mapping):
        member = {field.name: getattr(member, field.name) for field in dataclasses.fields(member)}
    if isinstance(member, Mapping) and all(type(key) in CONSTANTS for key in member):
        return ["dict", [[key, _layout(item, places)] for key, item in member.items()]]
    raise _NotPlain
