"""What a model's Python code reads from tensors. Traced tensors have no values, so a real call gives the answers."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench_runner.backends.graph.istft import istft
from bench_runner.portable.assumptions import MOST_READ, Assumption
from bench_runner.portable.users_lines import current_line

_COMPARISONS = (torch.equal, Tensor.equal)
_TESTS = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero, *_COMPARISONS)
_READS = (Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__index__)
_READS_OF_WEIGHTS = (*_READS, Tensor.__float__, Tensor.numpy, Tensor.data_ptr)
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
Place = tuple[Any, str]  # a function, and the line that called it
Answers = dict[Place, deque[Any]]


def _is_read(function: Any, args: Any) -> bool:
    """Whether the call gives Python a value that a graph can assume.

    A float is left out, since it would hardly be the same for the next input.
    """
    if function in _COMPARISONS:
        return args[0] is not args[1] and args[0].shape == args[1].shape
    if function in _TESTS:
        return True
    if function not in _READS:
        return False
    tensor = args[0]
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= MOST_READ


class Recording(TorchFunctionMode):
    """Notes what Python reads from tensors in a real call."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.answers: Answers = defaultdict(deque)
        self._of_weights: Answers = defaultdict(deque)
        self._of_others: set[Place] = set()
        self._memory = {_memory_of(weight) for weight in module.parameters()} - {None}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _READS_OF_WEIGHTS:
            place = function, current_line()
            if _memory_of(args[0]) in self._memory:
                self._of_weights[place].append(result)
            else:
                self._of_others.add(place)
        if _is_read(function, args):
            self.answers[function, current_line()].append(result)
        return result

    @property
    def outcomes(self) -> Answers:
        """The answers that decide a branch."""
        return {(function, line): values for (function, line), values in self.answers.items() if function in _TESTS}

    @property
    def constants(self) -> Answers:
        """The answers at the lines that read only parameters, which no input changes."""
        return {place: values for place, values in self._of_weights.items() if place not in self._of_others}


def _memory_of(x: Tensor) -> tuple[Any, ...] | None:
    """The same for a parameter as for its `.data` and `.detach()`. A part of it could have been chosen by the input."""
    if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested or x.is_meta:
        return None
    return x.data_ptr(), x.shape, x.dtype


class Replaying(TorchFunctionMode):
    """While tracing, gives Python the values that it read in the real call, and notes each as an assumption."""

    def __init__(self, answers: Answers, constants: Answers) -> None:
        super().__init__()
        self._answers = {place: deque(values) for place, values in answers.items()}
        self._constants = {place: deque(values) for place, values in constants.items()}
        self.assumed: list[tuple[Assumption, Tensor]] = []
        self.failed_function: Any = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._constants and function in _READS_OF_WEIGHTS:
            constants = self._constants.get((function, current_line()))
            if constants:
                return constants.popleft()
        if _is_read(function, args):
            line = current_line()
            answers = self._answers.get((function, line))
            if answers:
                self.assumed.append((Assumption.at(line, answers[0]), _value_read(function, args)))
                return answers.popleft()
        elif function in _COMPARISONS:
            return args[0] is args[1]
        if function in (torch.istft, Tensor.istft):
            return istft(*args, **kwargs or {})
        if function == _GET_DATA:  # The tracer would lose sight of it.
            return args[0].detach()
        try:
            return function(*args, **kwargs or {})
        except Exception:
            self.failed_function = function
            raise


def _value_read(function: Any, args: Any) -> Tensor:
    """A tensor whose `tolist()` is what the function gives Python."""
    tensor: Tensor = args[0]
    if function in _COMPARISONS:
        return tensor.eq(args[1]).all()
    if function is Tensor.tolist:
        for size in tensor.shape:
            int(size)  # Python gets a list of the traced length, so this fixes the axis.
        return tensor.clone()
    if function in _TESTS:
        return tensor.reshape(()).bool()
    return tensor.reshape(()).clone()
