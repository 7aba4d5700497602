"""Wraps the functions of torch that make up the phases other than forward."""

import functools
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench_runner.portable.wrapping import hide_frame, replace, uncompiled, wholly_uncompiled
from bench_runner.profiling.inside.sites import BACKWARD, FORWARD, LOADER, OPTIMIZER, OTHER, TRANSFER, ZERO_GRAD, Site
from bench_runner.profiling.inside.thread_log import ThreadLog

# A span within any other phase is part of that phase.
_COUNTS_WITHIN = {
    LOADER: (OTHER, FORWARD),
    TRANSFER: (OTHER,),
    BACKWARD: (OTHER, FORWARD, OPTIMIZER),
    OPTIMIZER: (OTHER, FORWARD, BACKWARD),
    OTHER: (OPTIMIZER,),
}
_EPOCH = "_bench_runner_epoch"


@dataclass(slots=True)
class Span:
    """A span that has ended without an error."""

    log: ThreadLog
    site: Site
    duration_s: float


@dataclass(slots=True)
class Epoch:
    loader: Callable[[], DataLoader[Any] | None]
    starting_s: float  # what `iter(loader)` took
    is_first: bool = True


class Recorder(Protocol):
    """Is told of the script's spans."""

    def log(self) -> ThreadLog: ...

    def site(self, frame: FrameType, phase: str, label: str) -> Site: ...

    def note_batch(self, span: Span, iterator: object, epoch: Epoch | None, cpu_s: float) -> None: ...

    def note_backward(self, log: ThreadLog) -> None: ...

    def note_update(self, log: ThreadLog) -> None: ...

    def note_optimizer(self) -> None: ...


# Is given the span, the call's arguments and its result
_After = Callable[[Span, tuple[Any, ...], dict[str, Any], Any], None]


class Hooks:
    def __init__(self, recorder: Recorder, undoing: ExitStack) -> None:
        self._recorder = recorder
        self._undoing = undoing
        self._is_active = True
        undoing.callback(setattr, self, "_is_active", False)
        self._hook_loaders()
        self._hook_transfers()
        self._hook_backward()
        self._hook_optimizers()

    def timed(
        self, function: Callable[..., Any], phase: str, label: str, after: _After | None = None
    ) -> Callable[..., Any]:
        """Returns the function with a span around it."""
        recorder = self._recorder

        @wholly_uncompiled
        def begin() -> tuple[ThreadLog, float] | None:
            if not self._is_active:
                return None
            log = recorder.log()
            if log.site.phase not in _COUNTS_WITHIN[phase] or log.is_paused or torch.compiler.is_compiling():
                return None
            if phase == LOADER:
                log.fetch_cpu_s = time.thread_time()
            return log, log.enter(recorder.site(sys._getframe(1), phase, label))

        @wholly_uncompiled
        def end(log: ThreadLog, start_s: float, *outcome: Any) -> None:
            site = log.site
            duration_s = log.leave() - start_s
            if outcome and after is not None:
                after(Span(log, site, duration_s), *outcome)
            elif phase == LOADER:
                log.leftover_wait_s = duration_s

        @uncompiled
        @functools.wraps(function)
        def timed_function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            begun = begin()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                if begun:
                    end(*begun)
                hide_frame(error)
                raise
            if begun:
                end(*begun, args, kwargs, result)
            return result

        return timed_function

    def _time(self, owner: object, name: str, phase: str, label: str, after: _After | None = None) -> None:
        replace(self._undoing, owner, name, self.timed(getattr(owner, name), phase, label, after))

    def _hook_loaders(self) -> None:
        def after_iter(span: Span, args: tuple[Any, ...], _: object, iterator: object) -> None:
            loader = args[0]
            # A loader holds its persistent workers' iterator, and a cycle would keep those processes alive.
            reference = weakref.ref(loader) if loader.persistent_workers else lambda: loader
            setattr(iterator, _EPOCH, Epoch(reference, starting_s=span.duration_s))

        def after_next(span: Span, args: tuple[Any, ...], _: object, batch: object) -> None:
            iterator = args[0]
            cpu_s = time.thread_time() - span.log.fetch_cpu_s
            self._recorder.note_batch(span, iterator, vars(iterator).get(_EPOCH), cpu_s)

        self._time(DataLoader, "__iter__", LOADER, "iter", after_iter)
        self._time(_BaseDataLoaderIter, "__next__", LOADER, "batch", after_next)

    def _hook_transfers(self) -> None:
        for name in ("to", "cuda", "cpu", "pin_memory"):
            method = getattr(torch.Tensor, name)
            hook = _TransferHook(method, self.timed(method, TRANSFER, name), self._recorder)
            replace(self._undoing, torch.Tensor, name, hook)

    def _hook_backward(self) -> None:
        def after(span: Span, args: object, kwargs: dict[str, Any], _: object) -> None:
            if kwargs.get("accumulate_grad"):  # `torch.autograd.grad` leaves nothing for an optimizer.
                self._recorder.note_backward(span.log)

        # All ways into autograd end here, and dynamo has no rule for this name.
        self._time(torch.autograd, "_engine_run_backward", BACKWARD, "backward", after)

    def _hook_optimizers(self) -> None:
        def after_step(span: Span, *_: object) -> None:
            self._recorder.note_update(span.log)

        original_patch = Optimizer._patch_step_function
        timed_steps: set[Callable[..., Any]] = set()

        def hook_step(kind: type[Optimizer]) -> None:
            if kind.step not in timed_steps:
                step = self.timed(self._with_timed_closure(kind.step), OPTIMIZER, kind.__name__, after_step)
                timed_steps.add(step)
                replace(self._undoing, kind, "step", step)

        @wholly_uncompiled
        def patch_step_function(optimizer: Optimizer) -> None:
            """torch calls this for each optimizer that is made or loaded."""
            original_patch(optimizer)
            if not is_dynamo_compiling():
                hook_step(type(optimizer))
                self._recorder.note_optimizer()

        for kind in Optimizer.__subclasses__():
            if getattr(kind.step, "hooked", False):  # A forked process may inherit its optimizer.
                hook_step(kind)
        replace(self._undoing, Optimizer, "_patch_step_function", patch_step_function)
        self._time(Optimizer, "zero_grad", OPTIMIZER, ZERO_GRAD)
        self._time(nn.Module, "zero_grad", OPTIMIZER, ZERO_GRAD)
        self._time(torch.amp.GradScaler, "step", OPTIMIZER, "GradScaler", after_step)
        self._time(torch.amp.GradScaler, "unscale_", OPTIMIZER, "GradScaler")
        self._time(torch.amp.GradScaler, "update", OPTIMIZER, "GradScaler")

    def _with_timed_closure(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning and LBFGS run the script's code within `step`, and that is not the optimizer's time."""

        @wholly_uncompiled
        def as_gap(value: Any) -> Any:
            if not callable(value):
                return value
            return self.timed(value, OTHER, "closure")

        @uncompiled
        @functools.wraps(step)
        def step_with_closure(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return step(optimizer, *args, **kwargs)
            if args:
                args = (as_gap(args[0]), *args[1:])
            if "closure" in kwargs:
                kwargs["closure"] = as_gap(kwargs["closure"])
            try:
                return step(optimizer, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        return step_with_closure


class _TransferHook:
    """Stands for a method of `Tensor`. The class still gives the original, which `__torch_function__` compares with."""

    def __init__(self, method: Any, timed_method: Any, recorder: Recorder) -> None:
        self._method = method
        self._timed_method = timed_method
        self._recorder = recorder

    @wholly_uncompiled
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self._method
        if is_dynamo_compiling() or self._recorder.log().site.phase != OTHER or torch.compiler.is_compiling():
            return self._method.__get__(tensor, owner)
        return self._timed_method.__get__(tensor, owner)
