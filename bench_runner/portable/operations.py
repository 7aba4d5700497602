"""The operations that a model applies to the probe's input, by which it is recognised without computing them.

Code that applies the same operations to the same tensors gives the same result. So each operation is compared with the
recorded one, and is answered with zeros of the recorded shape. After a difference, the probe is computed.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bench_runner.portable.identity import Weight
from bench_runner.portable.outputs import named_values

Call = Callable[[Sequence[Tensor]], Any]  # of the model, on the probe's inputs
_MOST_STEPS = 50_000
_PLAIN = (NoneType, EllipsisType, bool, int, float, complex, str, numpy.generic, Enum)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_READS_FORM = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "stride", "dtype", "device", "layout", "requires_grad"}
    | {"is_contiguous", "is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_nested", "is_sparse"}
)
# What these give does not depend on the input's values, so a model may keep it for later calls. They are computed.
_MAKES_CONSTANT = frozenset({"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"})
_CASTS = frozenset({"to", "type_as"})


class _Differs(BaseException):
    """An operation is not the recorded one, or cannot be recorded. No `except Exception` of a model's catches this."""


class _NewTensor(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Operand(NamedTuple):
    place: int  # among the operation's tensors


class _Step(NamedTuple):
    digest: str  # of the operation and its arguments
    result: Any  # with a `_NewTensor` or an `_Operand` for each tensor
    written: tuple[int, ...]  # the places of the operands that it writes to


@dataclass(frozen=True)
class Operations:
    """Each operation that depends on the input, in order."""

    steps: Sequence[_Step]
    output: str  # the digest of which tensors the model returns
    largest_bytes: int

    @classmethod
    def of(cls, call: Call, inputs: Sequence[Tensor], weights: Mapping[int, str]) -> "Operations | None":
        """Records a call. `weights` has the names, by id, of the tensors that are compared in another way."""
        recorder = _Recorder(inputs, weights)
        try:
            with recorder:
                output = call(inputs)
            return cls(recorder.steps, recorder.digest_of_output(output), recorder.largest_bytes)
        except _Differs:
            return None

    def output_if_same(self, call: Call, inputs: Sequence[Tensor], weights: Mapping[int, str]) -> Any:
        """Returns the call's output, with zeros for its values. None unless it does just what was recorded."""
        comparer = _Comparer(inputs, weights, self)
        try:
            with comparer:
                output = call(inputs)
            if comparer.is_at_end() and comparer.digest_of_output(output) == self.output:
                return output
        except (_Differs, Exception):  # The computed probe says what is wrong.
            return None
        return None


class _Follower(TorchFunctionMode):
    """Numbers the tensors that depend on the input, and computes the operations that have none of them."""

    def __init__(self, inputs: Sequence[Tensor], weights: Mapping[int, str]) -> None:
        super().__init__()
        self._weights = weights
        self._device = inputs[0].device
        self._numbers = WeakIdKeyDictionary()
        self._count = 0
        for x in inputs:
            self._number(x)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", name)
        if name in _READS_FORM or name in _MAKES_CONSTANT or (name in _CASTS and args[0] not in self._numbers):
            return function(*args, **kwargs)
        operands = _tensors_in((args, kwargs))
        if not any(x in self._numbers for x in operands):
            return function(*args, **kwargs)
        library = getattr(function, "__module__", None) or "torch"
        is_custom = library.startswith("torch._ops") and not library.endswith(".aten")
        if library.partition(".")[0] != "torch" or is_custom or name == "__set__":
            raise _Differs
        autocast = torch.is_autocast_enabled(self._device.type) and torch.get_autocast_dtype(self._device.type)
        digest = _digest((library, name, autocast, self._described((args, kwargs))))
        return self._take_step(digest, operands, lambda: function(*args, **kwargs))

    def digest_of_output(self, output: Any) -> str:
        return _digest([(name, self._described(x)) for name, x in named_values(output)])

    def _take_step(self, digest: str, operands: Sequence[Tensor], compute: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _number(self, x: Tensor) -> None:
        self._numbers[x] = self._count
        self._count += 1

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter):
                raise _Differs
            if value in self._numbers:
                return "computed", self._numbers[value], value.dtype
            return "given", self._weights.get(id(value)) or tuple(Weight.of(value)), value.dtype
        if isinstance(value, list | tuple):
            return [isinstance(value, list), *map(self._described, value)]
        if isinstance(value, dict):
            return {key: self._described(member) for key, member in value.items()}
        if isinstance(value, slice):
            return "slice", self._described((value.start, value.stop, value.step))
        if isinstance(value, _PLAIN + _OF_TORCH):
            return value
        raise _Differs


class _Recorder(_Follower):
    def __init__(self, inputs: Sequence[Tensor], weights: Mapping[int, str]) -> None:
        super().__init__(inputs, weights)
        self.steps: list[_Step] = []
        self.largest_bytes = 0

    def _take_step(self, digest: str, operands: Sequence[Tensor], compute: Callable[[], Any]) -> Any:
        forms = list(map(self._form_of, operands))
        versions = [x._version for x in operands]
        result = compute()
        if len(self.steps) == _MOST_STEPS or list(map(self._form_of, operands)) != forms:
            raise _Differs
        written = tuple(place for place, x in enumerate(operands) if x._version != versions[place])
        for place in written:
            self._number(operands[place])
        self.steps.append(_Step(digest, self._recorded(result, operands), written))
        return result

    def _recorded(self, result: Any, operands: Sequence[Tensor]) -> Any:
        if isinstance(result, list | tuple):
            return type(result)([self._recorded(member, operands) for member in result])
        if not isinstance(result, Tensor):
            return self._described(result)
        for place, operand in enumerate(operands):
            if result is operand:
                return _Operand(place)
        form = self._form_of(result)
        if result.device != self._device:
            raise _Differs
        self._number(result)
        self.largest_bytes = max(self.largest_bytes, result.untyped_storage().nbytes())
        return form

    def _form_of(self, x: Tensor) -> _NewTensor:
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise _Differs
        return _NewTensor(tuple(x.shape), x.stride(), x.dtype)


class _Comparer(_Follower):
    def __init__(self, inputs: Sequence[Tensor], weights: Mapping[int, str], operations: Operations) -> None:
        super().__init__(inputs, weights)
        self._steps = iter(operations.steps)
        self._has_differed = False
        self._zeros = torch.zeros(operations.largest_bytes, dtype=torch.uint8, device=self._device).untyped_storage()

    def is_at_end(self) -> bool:
        return not self._has_differed and next(self._steps, None) is None

    def _take_step(self, digest: str, operands: Sequence[Tensor], compute: Callable[[], Any]) -> Any:
        step = next(self._steps, None)
        if step is None or step.digest != digest:
            self._has_differed = True
            raise _Differs
        for place in step.written:
            self._number(operands[place])
        return self._stand_in(step.result, operands)

    def _stand_in(self, result: Any, operands: Sequence[Tensor]) -> Any:
        if isinstance(result, _Operand):
            return operands[result.place]
        if isinstance(result, _NewTensor):
            x = torch.empty(0, dtype=result.dtype, device=self._device)
            x.set_(self._zeros, 0, result.shape, result.strides)
            self._number(x)
            return x
        if isinstance(result, list | tuple):
            return type(result)([self._stand_in(member, operands) for member in result])
        return result


def _tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors in an operation's arguments."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, list | tuple):
        return [x for member in value for x in _tensors_in(member)]
    return []


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
