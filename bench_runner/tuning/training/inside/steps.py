"""Finds a script's training steps, and their losses."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench_runner.portable.wrapping import hide_frame, replace, uncompiled, wholly_uncompiled


class StepListener(Protocol):
    def on_loss(self, loss: Tensor) -> None: ...

    def on_optimizer(self, optimizer: Optimizer, has_gradients: bool) -> None:
        """Called before each of its steps. With a closure, as in Lightning, the gradients are yet to come."""

    def on_step(self) -> None: ...


class StepHooks:
    """A step ends with each update by the first optimizer that made one, so it holds all micro-batches and models.

    Without an optimizer, or with LBFGS, each backward pass is a step, which ends as the next one begins.
    """

    def __init__(self, listener: StepListener, undoing: ExitStack) -> None:
        self.has_scaler = False
        self.has_optimizer = False
        self.update_s = 0.0  # on the host, in all optimizers' steps but their closures
        self._update_start_s = 0.0
        self._listener = listener
        self._leader: int | None = None  # its id
        self._has_loss = False
        self._scaler: torch.amp.GradScaler | None = None  # that has scaled the next loss
        undoing.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        undoing.callback(register_optimizer_step_post_hook(self._after_update).remove)
        self._hook_backward(undoing)
        _call_after(undoing, Optimizer, "add_param_group", self._note_optimizer)
        _call_after(undoing, torch.amp.GradScaler, "scale", self._note_scaler)
        _call_after(undoing, torch.amp.GradScaler, "step", self._after_scaled_update)

    def _hook_backward(self, undoing: ExitStack) -> None:
        original = vars(torch.autograd)["_engine_run_backward"]

        @uncompiled
        @functools.wraps(original)
        def run_backward(roots: Sequence[Any], gradients: Sequence[Tensor | None], *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(roots, gradients, *args, **kwargs)
            if kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() == -1:
                self._before_backward(roots, gradients)
            try:
                return original(roots, gradients, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                self._update_start_s = time.monotonic()

        replace(undoing, torch.autograd, "_engine_run_backward", run_backward)

    @wholly_uncompiled
    def _before_backward(self, roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> None:
        if not self.has_optimizer:
            self._end_step()
        for root, gradient in zip(roots, gradients, strict=False):
            if not isinstance(root, Tensor) or gradient is None:
                continue
            loss = root.detach() * gradient.detach()
            if self._scaler is not None and self._scaler._scale is not None:
                loss = loss / self._scaler._scale.to(loss.device)
            self._listener.on_loss(loss)
            self._has_loss = True
        self._scaler = None

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self.has_optimizer |= not isinstance(optimizer, LBFGS)

    def _note_scaler(self, scaler: torch.amp.GradScaler, *_: object) -> None:
        if scaler.is_enabled():
            self.has_scaler = True
            self._scaler = scaler

    @wholly_uncompiled
    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if not is_dynamo_compiling():
            self._note_optimizer(optimizer)
            self._listener.on_optimizer(optimizer, has_gradients=self._has_loss)
            self._update_start_s = time.monotonic()

    @wholly_uncompiled
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if is_dynamo_compiling() or isinstance(optimizer, LBFGS):
            return
        self.update_s += time.monotonic() - self._update_start_s
        self._leader = self._leader or id(optimizer)
        if id(optimizer) == self._leader:
            self._end_step()

    def _after_scaled_update(self, scaler: torch.amp.GradScaler, optimizer: Optimizer, *_: object) -> None:
        """An update that the scaler skips ends a step too."""
        if id(optimizer) == self._leader or self._leader is None:
            self._end_step()

    def _end_step(self) -> None:
        if self._has_loss:
            self._has_loss = False
            self._listener.on_step()


def _call_after(undoing: ExitStack, owner: type, name: str, note: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @wholly_uncompiled
    def tell(*values: Any) -> None:
        note(*values)

    @uncompiled
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_dynamo_compiling():
            tell(*args, *kwargs.values())
        return result

    replace(undoing, owner, name, method)
