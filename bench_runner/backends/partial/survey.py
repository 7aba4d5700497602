"""Watches a module's submodules in eager calls: what they are given, how much they compute, and what else they do."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench_runner.backends.workload import Inputs
from bench_runner.devices.device import Device
from bench_runner.models.state import held_tensors
from bench_runner.portable.fast_parts import (
    Form,
    Opaque,
    Template,
    derived_weights,
    form_of,
    form_of_call,
    forwards_replaced,
)
from bench_runner.portable.outputs import tensors_in
from bench_runner.portable.python_state import PythonState

Shapes = tuple[tuple[int, ...], ...]
_PRODUCT = re.compile(r"convolution|mm|matmul|linear|attention|rnn|lstm|gru|transformer")
_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)


@dataclass
class CallsOfForm:
    """A submodule's calls whose arguments differ only in their tensors' sizes and values."""

    arguments: Template
    output: Template
    output_form: Hashable
    axis_orders: list[list[int]]
    passes: dict[Shapes, list[int]] = field(default_factory=dict)  # those in which each set of shapes came


@dataclass
class Submodule:
    """What the passes showed of one submodule."""

    path: str
    module: nn.Module
    forms: dict[Form, CallsOfForm] = field(default_factory=dict)
    work: float = 0.0  # about its multiplications and additions, in all passes but the edges'
    products: int = 0  # its convolutions and matrix products there
    is_pure: bool = True  # Its output is new, and follows from its arguments. It changes nothing else.


class _Counting(TorchDispatchMode):
    """Adds up the operators' work."""

    supports_higher_order_operators = True
    work = 0.0
    products = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        written = sum(x.numel() for x in tensors_in(result))
        if _PRODUCT.search(operator.__name__):
            operands = sorted(x.numel() for x in tensors_in(args))[-2:]
            self.work += math.sqrt(math.prod(operands) * written)  # which is exact for a product of two matrices
            self.products += 1
        elif not getattr(operator, "is_view", False):
            self.work += written
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        work = self.work
        yield
        self.work = work


class _Unchanged:
    """Tells whether tensors were written to. Through `.data` or NumPy, that leaves their version as it was."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kept = [(x, _version_of(x), _values_now(x)) for x in tensors]

    def __bool__(self) -> bool:
        for x, version, values in self._kept:
            if _version_of(x) != version or (values is not None and not torch.equal(x, values)):
                return False
        return True


def _version_of(x: Tensor) -> int:
    if x.is_inference():
        return 0
    return x._version


def _values_now(x: Tensor) -> Tensor | None:
    if not _is_dense(x):
        return None
    if isinstance(x, nn.Parameter):  # A copy of each would double the memory. This shows `weight.data = other`.
        return x.detach()
    return x.clone()


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_meta)


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class Survey:
    """Runs passes of a module, and keeps what each of its submodules did."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], device: Device) -> None:
        """`forward` calls the module, with any autocast."""
        self.submodules = {
            layer: Submodule(path, layer, is_pure=_may_be_pure(layer))
            for path, layer in module.named_modules()
            if layer is not module and not isinstance(layer, torch.jit.ScriptModule)
        }
        self._forward = forward
        self._device = device
        self._weights = {_memory_of(x) for x in held_tensors(module).values() if _is_dense(x)}
        self._derived = [(vars(layer), name) for layer in module.modules() for name in derived_weights(layer)]
        self._derived_values = [namespace[name] for namespace, name in self._derived]
        self._watchers = {layer: partial(self._watch, seen, layer.forward) for layer, seen in self.submodules.items()}
        self._states: dict[nn.Module, PythonState] = {}
        self._counting = _Counting()  # type: ignore[no-untyped-call]
        self.passes: list[Inputs] = []

    @property
    def work(self) -> float:
        return self._counting.work

    @property
    def products(self) -> int:
        return self._counting.products

    def run(self, real: Sequence[Inputs], other_values: Sequence[Inputs], edges: Sequence[Inputs]) -> None:
        """Watches a pass on each input. The model may refuse all but the real ones. The edges' work does not count."""
        held = {layer: _Unchanged(_tensors_of(layer)) for layer in self.submodules}
        with forwards_replaced(self._watchers):
            self._states = {layer: PythonState(layer) for layer in self.submodules}
            with self._counting:
                for inputs in real:
                    self._take_pass(inputs)
                for inputs in other_values:
                    with suppress(Exception):
                        self._take_pass(inputs)
            for inputs in edges:
                with suppress(Exception):
                    self._take_pass(inputs)
        written = {layer for layer, is_unchanged in held.items() if not is_unchanged}
        for layer, seen in self.submodules.items():
            seen.is_pure &= written.isdisjoint(layer.modules())

    def _take_pass(self, inputs: Inputs) -> None:
        self.passes.append(inputs)
        self._forward(*(x.clone() for x in inputs))

    def _watch(self, seen: Submodule, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counting = self._counting
        note_output = None
        if seen.is_pure:
            with counting.paused():
                note_output = self._note_arguments(seen, args, kwargs)
            seen.is_pure = False  # until its output shows otherwise
        work_before = counting.work
        products_before = counting.products
        output = forward(*args, **kwargs)
        seen.work += counting.work - work_before
        seen.products += counting.products - products_before
        if note_output:
            with counting.paused(), suppress(Opaque):
                seen.is_pure = note_output(output)
        return output

    def _note_arguments(
        self, seen: Submodule, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[Any], bool] | None:
        """Returns the function that records the call, given its output, and says whether the call was pure."""
        tensors: list[Tensor] = []
        try:
            form = form_of_call(args, kwargs, tensors)
        except Opaque:
            return None
        if self._has_changed(seen.module):  # by its caller
            return None
        shapes = tuple(tuple(x.shape) for x in tensors)
        are_unchanged = _Unchanged(tensors)
        random_state = self._random_state()

        def note_output(output: Any) -> bool:
            known = list(tensors)
            if form_of_call(args, kwargs, known) != form or not are_unchanged:
                return False
            if self._random_state() != random_state or self._has_changed(seen.module):
                return False
            output_form = form_of(output, known)
            new = known[len(tensors) :]
            if not new or not self._have_memory_of_their_own(new, tensors):
                return False
            if form not in seen.forms:
                arguments = Template.of((args, kwargs), tensors)
                orders = [sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True) for x in new]
                seen.forms[form] = CallsOfForm(arguments, Template.of(output, known), output_form, orders)
            calls = seen.forms[form]
            calls.passes.setdefault(shapes, []).append(len(self.passes) - 1)
            return calls.output_form == output_form

        return note_output

    def _have_memory_of_their_own(self, new: Sequence[Tensor], given: Sequence[Tensor]) -> bool:
        """Whether a later write to one of the new tensors would change no other. A program returns no views."""
        memories = set(map(_memory_of, new))
        return len(memories) == len(new) and memories.isdisjoint([*map(_memory_of, given), *self._weights])

    def _has_changed(self, layer: nn.Module) -> bool:
        now = [namespace[name] for namespace, name in self._derived]
        self._set_derived_weights(self._derived_values)
        has_changed = self._states[layer].has_changed()
        self._set_derived_weights(now)
        return has_changed

    def _set_derived_weights(self, values: Sequence[Tensor]) -> None:
        for (namespace, name), value in zip(self._derived, values, strict=True):
            namespace[name] = value

    def _random_state(self) -> Hashable:
        in_torch = [state.numpy().tobytes() for state in (torch.get_rng_state(), self._device.random_state())]
        _, keys, *place = numpy.random.get_state()
        return *in_torch, numpy.array(keys).tobytes(), *place, random.getstate()


def _tensors_of(layer: nn.Module) -> list[Tensor]:
    values = (*vars(layer).values(), *layer._parameters.values(), *layer._buffers.values())
    return [value for value in values if isinstance(value, Tensor)]


def _may_be_pure(module: nn.Module) -> bool:
    """A program would skip the user's hooks, and leave a module's own generator where it is."""
    for layer in module.modules():
        if layer._forward_hooks or len(layer._forward_pre_hooks) > len(derived_weights(layer)):
            return False
        if any(isinstance(value, _GENERATORS) for value in vars(layer).values()):
            return False
    return True


def record_arguments(
    forward: Callable[..., Any],
    passes: Sequence[Inputs],
    parts: Sequence[nn.Module],
    is_wanted: Callable[[nn.Module, Form, Shapes], bool],
) -> dict[tuple[nn.Module, Form], list[Inputs]]:
    """Runs the passes, and returns copies of the tensors of the wanted calls, by part and form."""
    recorded: dict[tuple[nn.Module, Form], list[Inputs]] = defaultdict(list)

    def record(part: nn.Module, own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        with suppress(Opaque):
            form = form_of_call(args, kwargs, tensors)
            if is_wanted(part, form, tuple(tuple(x.shape) for x in tensors)):
                recorded[part, form].append(tuple(x.detach().clone() for x in tensors))
        return own_forward(*args, **kwargs)

    with forwards_replaced({part: partial(record, part, part.forward) for part in parts}):
        for inputs in passes:
            with suppress(Exception):  # The model refuses a made-up call, perhaps after the part has had it.
                forward(*(x.clone() for x in inputs))
    return recorded
