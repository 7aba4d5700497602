"""What `apply` puts in the place of a module's `forward`."""

import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from bench_runner.portable import applied
from bench_runner.portable.binding import Binder, asking_for_a_dict
from bench_runner.portable.call_counts import CallCounts
from bench_runner.portable.calling import Runner
from bench_runner.portable.exported_module import ExportedModule, Recognised
from bench_runner.portable.monitor import TRAINING, Monitor
from bench_runner.status import NotFast

RunnerLoader = Callable[[Callable[[], nn.Module]], Runner]  # takes the function that gives the measured module
_TRACED = "The call is being traced, compiled or transformed"
_PLAIN_TENSORS = (Tensor, nn.Parameter)


class FastPath:
    """A program as it stands for one module of the user's. Making one changes nothing of that module."""

    def __init__(self, exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader) -> None:
        self.module = recognised.module
        self.method = exported.method
        self._keywords = exported.keywords
        self._may_train = "" in exported.identity.training
        self._device = exported.device
        self._device_type = exported.device.type
        twins = []

        def measured_module() -> nn.Module:
            twins.append(exported.measured_module(self.module))
            return twins[-1]

        self._runner = load_runner(measured_module)
        self._monitor = Monitor(exported, recognised, [weight for twin in twins for weight in twin.parameters()])
        self._dtypes = [argument.dtype for argument in self._runner.arguments]
        self._dtypes = [recognised.float_type if dtype.is_floating_point else dtype for dtype in self._dtypes]
        try:
            self.signature = inspect.signature(getattr(self.module, self.method))
        except ValueError:  # as for TorchScript
            self.signature = exported.binding.signature
        self._binder = Binder(exported.binding, exported.keywords, self._dtypes, self.signature)

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns what the module's own code would. Raises NotFast unless the program was proven for this call."""
        if self.module.training and not self._may_train:
            raise NotFast(TRAINING)
        if _is_traced():
            raise NotFast(_TRACED, is_by_choice=True)
        if torch.is_autocast_enabled(self._device_type):
            raise NotFast("The call is under autocast, and the export sets its own precision")
        as_dict = asking_for_a_dict(self._keywords, kwargs)
        try:
            inputs = self._binder.tensors(args, as_dict or kwargs)
        except TypeError:
            raise NotFast("The arguments do not fit the model's signature") from None
        inputs = self._checked(inputs)
        convert = self._monitor.converter()
        output = convert(self._runner(*inputs))
        if as_dict:
            return tuple(output.values())
        return output

    def _checked(self, inputs: Sequence[Any]) -> list[Tensor]:
        tensors = []
        for x, dtype, argument in zip(inputs, self._dtypes, self._runner.arguments, strict=True):
            if type(x) not in _PLAIN_TENSORS:
                raise NotFast(f"{argument.name} is a {type(x).__name__}, and no plain tensor")
            if x.dtype is not dtype:
                raise NotFast(f"{argument.name} holds {x.dtype}, and the export takes {dtype}")
            if x.device != self._device:
                raise NotFast(f"{argument.name} is on {x.device}, and the export runs on {self._device}")
            tensors.append(x.detach() if x.requires_grad else x)
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *self.module.parameters())):
            raise NotFast("The call wants gradients, since it is not under torch.no_grad()")
        return tensors


def _is_traced() -> bool:
    """Whether something follows the call's operators: a trace, a dispatch mode, vmap or forward-mode AD."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class FastForward:
    """Runs the program for the calls that it was proven for, and the user's own code for all others."""

    # With no `__dict__`, a `functools.wraps` around it copies nothing of ours.
    __slots__ = (
        "__signature__",
        "__weakref__",
        "__wrapped__",
        "_had_attribute",
        "_note_tracing",
        "_path",
        "counts",
        "method",
        "module",
    )

    def __init__(self, path: FastPath) -> None:
        """Takes the place of the module's method."""
        self.module = path.module
        self.counts = counts = CallCounts()
        self._path: FastPath | None = path
        self.method = path.method
        self._had_attribute = path.method in vars(path.module)
        self.__wrapped__ = getattr(path.module, path.method)
        self.__signature__ = path.signature

        def note_tracing() -> bool:
            return counts.note_original(_TRACED)

        # This is torch.compiler.assume_constant_result, without importing the compiler. So it runs once, untraced.
        vars(note_tracing)["_dynamo_marked_constant"] = True
        self._note_tracing = note_tracing
        vars(path.module)[path.method] = self
        applied.ALL.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            self._note_tracing()
            return self.__wrapped__(*args, **kwargs)
        path = self._path
        if path is None or (applied.PROBING and threading.get_ident() in applied.PROBING):
            return self.__wrapped__(*args, **kwargs)
        try:
            output = path.run(args, kwargs)
        except NotFast as refusal:
            reason = str(refusal)
            is_news = self.counts.note_original(reason) and not refusal.is_by_choice
        else:
            self.counts.note_fast()
            return output
        output = self.__wrapped__(*args, **kwargs)
        if is_news:
            warnings.warn(f"{reason}. Such calls run in your model's own code, with no speed-up.", stacklevel=2)
        return output

    def remove(self) -> None:
        """Puts the earlier method back. Within a wrapper that came later, this one stays, and passes every call on."""
        self._path = None
        applied.ALL.discard(self)
        attributes = vars(self.module)
        for name in [name for name, value in attributes.items() if value is self]:
            if name == self.method and not self._had_attribute:
                del attributes[name]
            else:
                attributes[name] = self.__wrapped__

    def __getattr__(self, name: str) -> Any:
        """Gives what the user's own method has, such as its name and its code."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets its own code back, so that it needs no export."""
        if self._had_attribute:
            return getitem, ([self.__wrapped__], 0)
        return getattr, (self.module, self.method)
