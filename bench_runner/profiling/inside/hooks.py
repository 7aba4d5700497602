"""Wraps the functions of torch that make up the phases other than forward."""

import functools
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench_runner.portable.wrapping import hide_frame, replace, uncompiled, wholly_uncompiled
from bench_runner.profiling.inside.sites import BACKWARD, FORWARD, LOADER, OPTIMIZER, OTHER, TRANSFER, Site
from bench_runner.profiling.inside.thread_log import ThreadLog
from bench_runner.scripts.place import Place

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
class Epoch:
    loader: Callable[[], DataLoader[Any] | None]
    starting_s: float  # what `iter(loader)` took
    place: Place | None = None  # of the first fetch


class Recorder(Protocol):
    """Is told of the script's spans. Its methods must be kept from torch.compile."""

    def log(self) -> ThreadLog: ...

    def note_batch(
        self, log: ThreadLog, iterator: object, epoch: Epoch | None, wait_s: float, cpu_s: float
    ) -> None: ...

    def note_backward(self, log: ThreadLog) -> None: ...

    def note_update(self, log: ThreadLog) -> None: ...

    def note_optimizer(self) -> None: ...


class Hooks:
    """The wrappers run with cold caches, so each makes as few calls as it can, and none walks the stack."""

    def __init__(self, recorder: Recorder, undoing: ExitStack) -> None:
        self._recorder = recorder
        self._undoing = undoing
        self._closure = Site(OTHER, "closure")
        self._hook_loaders()
        self._hook_transfers()
        self._hook_backward()
        self._hook_optimizers()

    def timed(
        self, function: Callable[..., Any], site: Site, after: Callable[[ThreadLog], None] | None = None
    ) -> Callable[..., Any]:
        """Returns the function with a span around it."""
        current_log = self._recorder.log
        counts_within = _COUNTS_WITHIN[site.phase]

        @uncompiled
        @functools.wraps(function)
        def timed_function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            try:
                log = current_log()
                if log.site.phase not in counts_within or log.is_paused:
                    return function(*args, **kwargs)
                log.enter(site)
                try:
                    result = function(*args, **kwargs)
                finally:
                    log.leave()
            except BaseException as error:
                hide_frame(error)
                raise
            # `torch.autograd.grad` leaves nothing for an optimizer.
            if after is not None and kwargs.get("accumulate_grad", True):
                after(log)
            return result

        return timed_function

    def _time(self, owner: object, name: str, site: Site, after: Callable[[ThreadLog], None] | None = None) -> None:
        replace(self._undoing, owner, name, self.timed(getattr(owner, name), site, after))

    def _hook_loaders(self) -> None:
        recorder = self._recorder
        original_iter = DataLoader.__iter__
        original_next = _BaseDataLoaderIter.__next__
        timed_iter = self.timed(original_iter, Site(LOADER, "iter"))
        site = Site(LOADER, "batch")

        @uncompiled
        @functools.wraps(original_iter)
        def start_epoch(loader: DataLoader[Any]) -> Any:
            if is_dynamo_compiling():
                return original_iter(loader)
            start_s = time.monotonic()
            iterator = timed_iter(loader)
            # A loader holds its persistent workers' iterator, and a cycle would keep those processes alive.
            reference = weakref.ref(loader) if loader.persistent_workers else lambda: loader
            setattr(iterator, _EPOCH, Epoch(reference, starting_s=time.monotonic() - start_s))
            return iterator

        @uncompiled
        @functools.wraps(original_next)
        def fetch(iterator: _BaseDataLoaderIter) -> Any:
            if is_dynamo_compiling():
                return original_next(iterator)
            try:
                log = recorder.log()
                if log.site.phase not in _COUNTS_WITHIN[LOADER] or log.is_paused:
                    return original_next(iterator)
                start_s = log.enter(site)
                start_cpu_s = time.thread_time()
                try:
                    batch = original_next(iterator)
                except BaseException:
                    log.leftover_wait_s = log.leave() - start_s
                    raise
            except BaseException as error:
                hide_frame(error)
                raise
            cpu_s = time.thread_time() - start_cpu_s
            recorder.note_batch(log, iterator, iterator.__dict__.get(_EPOCH), log.leave() - start_s, cpu_s)
            return batch

        replace(self._undoing, DataLoader, "__iter__", start_epoch)
        replace(self._undoing, _BaseDataLoaderIter, "__next__", fetch)

    def _hook_transfers(self) -> None:
        for name in ("to", "cuda", "cpu", "pin_memory"):
            method = getattr(torch.Tensor, name)
            hook = _TransferHook(method, self.timed(method, Site(TRANSFER, name)), self._recorder)
            replace(self._undoing, torch.Tensor, name, hook)

    def _hook_backward(self) -> None:
        # All ways into autograd end here, and dynamo has no rule for this name.
        site = Site(BACKWARD, "backward", extends_body=True)
        self._time(torch.autograd, "_engine_run_backward", site, self._recorder.note_backward)

    def _hook_optimizers(self) -> None:
        note_update = self._recorder.note_update
        original_patch = Optimizer._patch_step_function
        timed_steps: set[Callable[..., Any]] = set()

        def hook_step(kind: type[Optimizer]) -> None:
            if kind.step not in timed_steps:
                site = Site(OPTIMIZER, kind.__name__, extends_body=True)
                step = self.timed(self._with_timed_closure(kind.step), site, note_update)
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
        for owner in (Optimizer, nn.Module):
            self._time(owner, "zero_grad", Site(OPTIMIZER, "zero_grad"))
        self._time(torch.amp.GradScaler, "step", Site(OPTIMIZER, "GradScaler", extends_body=True), note_update)
        for name in ("unscale_", "update"):
            self._time(torch.amp.GradScaler, name, Site(OPTIMIZER, "GradScaler"))

    def _with_timed_closure(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning and LBFGS run the script's code within `step`, and that is not the optimizer's time."""

        @wholly_uncompiled
        def as_gap(value: Any) -> Any:
            if not isinstance(value, FunctionType | MethodType | functools.partial):
                return value
            return self.timed(value, self._closure, _end_step)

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


@wholly_uncompiled
def _end_step(log: ThreadLog) -> None:
    """LBFGS calls its closure many times in one update, and each call is a step."""
    log.finder.note_update()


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
