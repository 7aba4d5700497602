"""Takes a call of the user's module to its program, if the program was proven for it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from bench_runner.portable.binding import Binder, asking_for_a_dict, by_name
from bench_runner.portable.calling import Runner
from bench_runner.portable.exported_module import CallStyle, ExportedModule, Recognised
from bench_runner.portable.monitor import TRAINING, Monitor
from bench_runner.portable.output_types import Converter
from bench_runner.status import NotFast

R = TypeVar("R")
RunnerLoader = Callable[[Callable[[], nn.Module]], Any]  # takes the function that gives the measured module
TRACED = "The call is being traced, compiled or transformed"
WANTS_GRADIENTS = "The call wants gradients, since it is not under torch.no_grad()"
PLAIN_TENSORS = (Tensor, nn.Parameter)


class GuardedPath(ABC, Generic[R]):
    """A program as it stands for one module of the user's. Making one changes nothing of that module."""

    takes_training_mode = False  # where that computes the same

    def __init__(self, exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader) -> None:
        self.module = recognised.module
        self.method = exported.method
        self._exported = exported
        self._may_train = self.takes_training_mode or "" in exported.identity.training
        self._device = exported.device
        self._device_type = exported.device.type
        twins = []

        def measured_module() -> nn.Module:
            twins.append(exported.measured_module(self.module))
            return twins[-1]

        self.runner: R = load_runner(measured_module)
        program_weights = [weight for twin in twins for weight in twin.parameters()]
        self._monitor = Monitor(exported, recognised, program_weights, self.takes_training_mode)
        try:
            self.signature = inspect.signature(getattr(self.module, self.method))
        except ValueError:  # as for TorchScript
            self.signature = exported.binding.signature

    @abstractmethod
    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns what the module's own code would. Raises NotFast unless the program was proven for this call."""

    def why_slow(self) -> str | None:
        """Returns why this thread's last call, though `run` answered it, came down to the module's own code."""
        return None

    def _autocast_of_call(self) -> torch.dtype | None:
        """Returns the type of the caller's autocast, if any. Raises NotFast for a mode that no program takes."""
        if self.module.training and not self._may_train:
            raise NotFast(TRAINING)
        if _is_traced():
            raise NotFast(TRACED, is_by_choice=True)
        autocast = None
        if torch.is_autocast_enabled(self._device_type):
            autocast = torch.get_autocast_dtype(self._device_type)
            if autocast != self._exported.autocast:
                raise NotFast("The call is under autocast, and the export sets its own precision")
        return autocast


class FastPath(GuardedPath[Runner]):
    """The path of a program that takes flat tensors."""

    def __init__(self, exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader) -> None:
        super().__init__(exported, recognised, load_runner)
        self._keywords = exported.keywords
        self._dtypes = [argument.dtype for argument in self.runner.arguments]
        self._dtypes = [recognised.float_type if dtype.is_floating_point else dtype for dtype in self._dtypes]
        self._binder = Binder(exported.binding, exported.keywords, self._dtypes, self.signature)
        self._styles: dict[CallStyle, tuple[Converter, list[bool]] | None] = {}

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        autocast = self._autocast_of_call()
        as_dict = asking_for_a_dict(self._keywords, kwargs)
        try:
            inputs = self._binder.tensors(args, as_dict or kwargs)
        except TypeError:
            raise NotFast("The arguments do not fit the model's signature") from None
        self._check(inputs, autocast)
        if torch.is_grad_enabled() and any(x.requires_grad for x in chain(inputs, self.module.parameters())):
            output = self._with_gradients(inputs, autocast)
        else:
            convert = self._monitor.converter()
            if autocast:
                convert, _ = self._in_style(CallStyle(autocast, tuple(x.dtype for x in inputs)))
            output = convert(self._program_output(inputs))
        if as_dict:
            return tuple(output.values())
        if self._exported.updated_argument:
            name, keys = self._exported.updated_argument
            updated = by_name(self.signature, args, kwargs)[name]
            updated.update({key: output[key] for key in keys})
            return updated
        return output

    def _check(self, inputs: Sequence[Any], autocast: torch.dtype | None) -> None:
        for x, dtype, argument in zip(inputs, self._dtypes, self.runner.arguments, strict=True):
            if type(x) not in PLAIN_TENSORS:
                raise NotFast(f"{argument.name} is a {type(x).__name__}, and no plain tensor")
            if x.dtype is not dtype and not (dtype.is_floating_point and x.dtype is autocast):
                raise NotFast(f"{argument.name} holds {x.dtype}, and the export takes {dtype}")
            if x.device != self._device:
                raise NotFast(f"{argument.name} is on {x.device}, and the export runs on {self._device}")

    def _program_output(self, inputs: Sequence[Tensor]) -> Any:
        return self.runner(*[x.detach() if x.requires_grad else x for x in inputs])

    def _with_gradients(self, inputs: Sequence[Tensor], autocast: torch.dtype | None) -> Any:
        raise NotFast(WANTS_GRADIENTS)

    def _in_style(self, style: CallStyle) -> tuple[Converter, list[bool]]:
        """Returns the converter for calls in that style, and which tensors of their output want a gradient."""
        if style not in self._styles:
            self._styles[style] = self._exported.output_in_style(self.module, style)
        known = self._styles[style]
        if known is None:
            raise NotFast("The model's own code fails on a small input with this call's types and gradients")
        return known


def _is_traced() -> bool:
    """Whether something follows the call's operators: a trace, a dispatch mode, vmap or forward-mode AD."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
