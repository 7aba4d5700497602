"""Turns a call of the model's own `forward` into the flat tensors that its program takes."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from bench_runner.portable.arguments import CallForm
from bench_runner.portable.calling import Unproven
from bench_runner.portable.outputs import members_of

_MOST_PLANS = 64
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Fill:
    """The tensor that stands for an argument which is left out, as a mask of ones does."""

    value: int
    like: str  # the argument that gives its shape
    axes: tuple[int, ...]  # of that one

    def fits(self, like: object) -> bool:
        return isinstance(like, Tensor) and like.dim() == self.axes[-1] + 1

    def shape_for(self, like: Tensor) -> tuple[int, ...]:
        return tuple(like.shape[axis] for axis in self.axes)

    def tensor_for(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.full(self.shape_for(like), self.value, dtype=dtype, device=like.device)


@dataclass(frozen=True)
class Keywords:
    """The ways in which a call may differ from the measured one. Each was seen to give the same result."""

    same: Mapping[str, Sequence[object]] = field(default_factory=dict)  # plain values
    optional: Collection[str] = ()  # measured plain values that may be left out
    ignored: Collection[str] = ()  # tensors that the model never looks at
    fills: Mapping[str, Fill] = field(default_factory=dict)
    gives_tuple: bool = False  # With `return_dict=False`, the model returns its output's values as a tuple.


class Binding(NamedTuple):
    """How the measured module was called."""

    form: CallForm
    signature: inspect.Signature  # with `...` for a default that is no plain value
    implied: dict[str, Any]  # keywords that the measurement added, and that a caller of `load` need not repeat


def by_name(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each given argument under its name, also those in `*args` and `**kwargs`."""
    named = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind == Parameter.VAR_KEYWORD:
            named.update(value)
        elif kind == Parameter.VAR_POSITIONAL:
            named.update({f"argument {number}": item for number, item in enumerate(value, 1)})
        else:
            named[name] = value
    return named


def _defaults(signature: inspect.Signature) -> dict[str, Any]:
    parameters = signature.parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not Parameter.empty}


@dataclass(frozen=True)
class _Plan:
    """What is known of all calls with one number of positional arguments and one set of keywords."""

    tensors: list[tuple[int, int]]  # the place among the given values, and the one among the program's inputs
    others: list[tuple[int, str]]  # the place and the name of each other value
    differing: list[str]  # the arguments that are left out, and must not be


class Binder:
    """Takes a call by the model's signature and defaults. Only its tensors' values and sizes may be new."""

    def __init__(
        self,
        binding: Binding,
        keywords: Keywords,
        dtypes: Sequence[torch.dtype],
        signature: inspect.Signature | None = None,
    ) -> None:
        """`signature` is that of the user's own module, whose library may be another release."""
        if signature is None or all(parameter.kind in _VARIADIC for parameter in signature.parameters.values()):
            signature = binding.signature
        self._signature = signature
        self._keywords = keywords
        self._dtypes = dtypes
        self._placeholders = [torch.empty(0) for _ in dtypes]
        self._places = {id(placeholder): place for place, placeholder in enumerate(self._placeholders)}
        self._measured = by_name(signature, *binding.form.filled(self._placeholders))
        self._tensor_places = {
            name: self._places[id(value)] for name, value in self._measured.items() if isinstance(value, Tensor)
        }
        self._defaults = _defaults(signature)
        as_measured = {name: value for name, value in _defaults(binding.signature).items() if value is not ...}
        self._wanted = self._defaults | as_measured | self._measured
        self._fills = [
            (self._tensor_places[name], fill) for name, fill in self._keywords.fills.items() if name in self._measured
        ]
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Returns what stands in the place of each measured tensor.

        Raises Unproven if the call differs in anything else, and TypeError if the signature does not take it.
        """
        key = (len(args), *kwargs)
        plan = self._plans.get(key) or self._plan(key, len(args), kwargs)
        values = (*args, *kwargs.values())
        inputs: list[Any] = [None] * len(self._dtypes)
        for given, place in plan.tensors:
            inputs[place] = values[given]
        differing = plan.differing
        for given, name in plan.others:
            if not self._takes(name, values[given], inputs):
                differing = [*differing, name]
        for place, fill in self._fills:
            like = inputs[self._tensor_places[fill.like]]
            if inputs[place] is None and fill.fits(like):
                inputs[place] = fill.tensor_for(like, self._dtypes[place])
        for name, place in self._tensor_places.items():
            if inputs[place] is None:
                differing = [*differing, name]
        if differing:
            raise Unproven(f"The call differs from the measured one in {' and '.join(dict.fromkeys(differing))}")
        return inputs

    def _plan(self, key: tuple[object, ...], positional: int, keywords: Collection[str]) -> _Plan:
        places = {name: place for place, name in enumerate(keywords, positional)}
        given = by_name(self._signature, range(positional), places)
        plan = _Plan(tensors=[], others=[], differing=[])
        for name, place in given.items():
            if name in self._tensor_places:
                plan.tensors.append((place, self._tensor_places[name]))
            else:
                plan.others.append((place, name))
        for name in self._wanted:
            if name not in given and name not in self._tensor_places and not self._may_be_left_out(name):
                plan.differing.append(name)
        if len(self._plans) < _MOST_PLANS:
            self._plans[key] = plan
        return plan

    def _may_be_left_out(self, name: str) -> bool:
        if name in self._keywords.optional:
            return True
        if name not in self._defaults:
            return name not in self._measured
        return self._takes(name, self._defaults[name], [None] * len(self._dtypes))

    def _takes(self, name: str, value: Any, inputs: list[Any]) -> bool:
        """Whether an argument that is no measured tensor gives the same result. Tensors within it go to `inputs`."""
        keywords = self._keywords
        for same in keywords.same.get(name, ()):
            if value is same:
                return True
        if isinstance(value, Tensor) and name not in self._measured:
            return name in keywords.ignored or self._is_fill(name, value, inputs)
        return name in self._wanted and self._match(self._wanted[name], value, inputs)

    def _is_fill(self, name: str, value: Tensor, inputs: list[Any]) -> bool:
        fill = self._keywords.fills.get(name)
        if fill is None:
            return False
        like = inputs[self._tensor_places[fill.like]]
        if not fill.fits(like) or value.shape != fill.shape_for(like) or value.device != like.device:
            return False
        return not value.is_floating_point() and bool((value == fill.value).all())

    def _match(self, measured: Any, value: Any, inputs: list[Any]) -> bool:
        if value is measured:
            return True
        if id(measured) in self._places:
            inputs[self._places[id(measured)]] = value
            return value is not None
        if isinstance(measured, numpy.ndarray | Tensor) or isinstance(value, numpy.ndarray | Tensor):
            return isinstance(value, numpy.ndarray) and numpy.array_equal(measured, value)
        measured_members = dict(members_of(measured))
        members = dict(members_of(value))
        if not measured_members:
            return not members and isinstance(value, bool) == isinstance(measured, bool) and bool(value == measured)
        if measured_members.keys() != members.keys():
            return False
        return all(self._match(member, members[key], inputs) for key, member in measured_members.items())


def asking_for_a_dict(keywords: Keywords, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """If a call asks for a tuple that can be made from the output, returns its keywords with `return_dict=True`."""
    if not keywords.gives_tuple or kwargs.get("return_dict") is not False:
        return None
    return kwargs | {"return_dict": True}
