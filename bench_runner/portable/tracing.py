"""torch.jit.trace with a guard for each value that the model's Python code reads, since a trace bakes those in."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench_runner.portable.assumptions import MOST_READ, Assumption
from bench_runner.portable.python_state import PythonState
from bench_runner.portable.users_lines import current_line
from bench_runner.status import DataDependentBranch

_TESTS = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
_READS_ONE = (Tensor.item, Tensor.__int__, Tensor.__index__, Tensor.__float__)
_READS_ALL = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_COPIES = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _values_read(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Tensors that hold what Python learns from this call, if the call takes values out of tensors."""
    if function in _TESTS:
        yield args[0].reshape(()).to(torch.bool)
    elif function in _READS_ONE or function in _READS_ALL:
        yield args[0]
    elif function is Tensor.__len__:
        yield torch._shape_as_tensor(args[0])[0]
    elif function in (torch.equal, Tensor.equal):
        if args[0].shape == args[1].shape:
            yield (args[0] == args[1]).all()
        else:
            yield torch._shape_as_tensor(args[0])
    elif function in (torch.allclose, Tensor.allclose):
        yield torch.isclose(*args, **kwargs).all()
    elif function is Tensor.__contains__:
        yield (args[0] == args[1]).any()
    elif function in _COPIES and args:
        data = args[-1] if function is Tensor.new_tensor else args[0]
        if isinstance(data, list | tuple) or function in (torch.tensor, Tensor.new_tensor):
            yield from (leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor))


class _Guarding(TorchFunctionMode):
    """Records each value that Python reads, with its line."""

    def __init__(self) -> None:
        super().__init__()
        self.read: list[tuple[str, Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.read += [(current_line(), value.detach().clone()) for value in _values_read(function, args, kwargs or {})]
        return result


class _ValueCalls(TorchFunctionMode):
    """Notices the calls that read values without dispatching an operator."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS_ALL or function in _COPIES:
            self.found |= next(_values_read(function, args, kwargs or {}), None) is not None
        return function(*args, **kwargs or {})


class _ValueOperators(TorchDispatchMode):
    """Notices the operators whose result or shape depends on values."""

    found = False
    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.index.Tensor:
            self.found |= any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.found |= not _DATA_DEPENDENT.isdisjoint(getattr(operator, "tags", ()))
        return operator(*args, **kwargs or {})


def reads_values(forward: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    """Whether an eager call takes a value out of a tensor, or makes a tensor whose shape depends on values."""
    with _ValueCalls() as calls, _ValueOperators() as operators:  # type: ignore[no-untyped-call]
        forward(*(x.clone() for x in inputs))
    return calls.found or operators.found


class _WithGuards(nn.Module):
    """Returns the model's output, and each value that was read."""

    def __init__(self, model: nn.Module, assumptions: list[Assumption]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._note = assumptions.append

    def forward(self, *inputs: Tensor) -> Any:
        with _Guarding() as guarding:
            output = self.model(*inputs)
        for line, value in guarding.read:
            if value.numel() > MOST_READ:
                raise DataDependentBranch(f"at {line}, where Python takes a whole tensor that a trace would fix.")
            self._note(Assumption.at(line, value.tolist()))
        return (output, *(value for _, value in guarding.read))


@dataclass(frozen=True)
class Guarded:
    """A trace that raises for an input from which Python would have read other values."""

    program: Any
    assumptions: Sequence[Assumption]

    def __call__(self, *inputs: Tensor) -> Any:
        output, *values = self.program(*inputs)
        for assumption, value in zip(self.assumptions, values, strict=True):
            assumption.check(value)
        return output


def guarded(program: Any, assumptions: Sequence[Assumption] | None) -> Any:
    return program if assumptions is None else Guarded(program, assumptions)


def trace(model: nn.Module, *inputs: Tensor) -> tuple[Any, list[Assumption] | None]:
    """The trace, and what `guarded` needs with it. The model is left in the state that it had."""
    state = PythonState(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.layout == torch.strided]

    def restore() -> None:
        state.restore()
        for buffer, before in buffers:
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                buffer.data.copy_(before)

    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules())
    with torch.random.fork_rng([x.device for x in inputs[:1] if x.is_cuda]), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if isinstance(model, torch.jit.ScriptModule):
            return model, None
        assumptions = list[Assumption]() if is_scripted or reads_values(model, inputs) else None
        restore()
        traced_module = model if assumptions is None else _WithGuards(model, assumptions)
        program = torch.jit.trace(traced_module, inputs, strict=False, check_trace=False)
    restore()
    return program, assumptions


class TracedForTraining:
    """A trace of the user's model, for as long as its attributes are those that were traced. After that, the model."""

    def __init__(
        self, model: nn.Module, eager: Callable[..., Any], traced: tuple[Any, list[Assumption] | None]
    ) -> None:
        self._eager = eager
        self._program = guarded(*traced)
        self._state = PythonState(model)
        self._changes_itself: bool | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._changes_itself is None:  # as a model does that counts its steps
            output = self._eager(*inputs)
            self._changes_itself = self._state.has_changed()
            return output
        if self._changes_itself or self._state.has_changed():
            warnings.warn("The model's attributes have changed since it was traced, so it runs eagerly.", stacklevel=2)
            return self._eager(*inputs)
        return self._program(*inputs)
