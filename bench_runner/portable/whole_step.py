"""Autocast and accumulation, applied from outside to a function that does a whole training step."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench_runner.portable import switches
from bench_runner.portable.accumulation import micro_batches
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.optimizers import weights_of
from bench_runner.portable.outputs import map_tensors
from bench_runner.portable.precision import in_autocast
from bench_runner.status import Unsupported


class _MicroBatchDone(BaseException):
    """Leaves the step after its backward pass. The step's own `except Exception` lets it through."""


def trained_weights(model: nn.Module) -> list[Tensor]:
    """Returns the model's weights and those of every optimizer, since a step may also train a loss's."""
    gc.collect()
    optimizers = [value for value in gc.get_objects() if issubclass(type(value), Optimizer)]
    groups = [weights_of(optimizer) for optimizer in optimizers if hasattr(optimizer, "param_groups")]
    groups.sort(key=lambda group: [weight.shape for weight in group])  # so that all ranks have one order
    held = [weight for group in groups for weight in group]
    return [weight for weight in dict.fromkeys([*model.parameters(), *held]) if weight.requires_grad]


class WholeStep:
    """Calls the step under autocast, which its backward passes and updates are kept out of.

    To accumulate, it calls the step on each micro-batch, and leaves it right after the backward pass in all but the
    last. So clipping, the update, schedulers and averages happen once, on the whole batch's gradient.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        model: nn.Module,
        device_type: str,
        autocast: torch.dtype | None,
        accumulate: int,
    ) -> None:
        self._step = step
        if autocast:
            self._step = in_autocast(step, device_type, autocast)
        self._device_type = device_type
        self._has_autocast = autocast is not None
        self.accumulate = accumulate
        self._weights = trained_weights(model) if accumulate > 1 else []
        self._gradients: list[Tensor | None] = []  # of the micro-batches so far, out of the reach of `zero_grad`
        self._share = 1.0  # of the batch's items that the step is called on
        self._is_last = True  # of the micro-batches
        self._has_run_backward = False  # in this micro-batch
        self._is_in_backward = False
        self._autocast_states: list[bool] = []  # before each update that is under way
        self._torch_backward = torch.autograd.backward

    def __call__(self, *batch: Any, **named: Any) -> Any:
        """Takes one step, and returns what the step does. With accumulation, that is for the last micro-batch."""
        begin_step()
        *earlier, last = micro_batches((batch, named), self.accumulate)
        self._gradients = []
        self._autocast_states = []
        with self._hooked():
            for share, (args, kwargs) in earlier:
                with suppress(_MicroBatchDone):
                    self._call_step(args, kwargs, share, is_last=False)
            share, (args, kwargs) = last
            return self._call_step(args, kwargs, share, is_last=True)

    def _call_step(self, args: Any, kwargs: Any, share: float, is_last: bool) -> Any:
        self._share = share
        self._is_last = is_last
        self._has_run_backward = False
        returned = self._step(*args, **kwargs)
        if share < 1 and not self._has_run_backward:
            raise _cannot_accumulate("calls no backward()")
        return returned

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        self._torch_backward = torch.autograd.backward
        with (
            switches.attribute(torch.autograd, "backward", self._on_backward),
            register_optimizer_step_pre_hook(self._begin_update),
            register_optimizer_step_post_hook(self._end_update),
        ):
            yield

    def _on_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # Checkpointing starts one within another.
            self._torch_backward(tensors, *args, **kwargs)
            return
        if self._share < 1:
            if self._has_run_backward:
                raise _cannot_accumulate("runs several backward passes")
            tensors = map_tensors(lambda loss: self._share * loss, tensors)
            for weight, gradient in zip(self._weights, self._gradients, strict=False):
                weight.grad = gradient
            self._gradients = []
        self._has_run_backward = True
        self._is_in_backward = True
        try:
            with torch.autocast(self._device_type, enabled=False) if self._has_autocast else nullcontext():
                self._backward(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        if not self._is_last:
            self._gradients = [weight.grad for weight in self._weights]
            for weight in self._weights:
                weight.grad = None
            raise _MicroBatchDone

    def _backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        self._torch_backward(tensors, *args, **kwargs)

    def _begin_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._share < 1 and (self._is_in_backward or not self._has_run_backward):
            raise _cannot_accumulate("steps an optimizer before its backward pass has ended")
        self._autocast_states.append(torch.is_autocast_enabled(self._device_type))
        if self._has_autocast and not isinstance(optimizer, torch.optim.LBFGS):  # which calls the model
            torch.set_autocast_enabled(self._device_type, False)

    def _end_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        was_enabled = self._autocast_states.pop()
        if self._has_autocast:
            torch.set_autocast_enabled(self._device_type, was_enabled)
            torch.clear_autocast_cache()  # which holds casts of the old weights


def _cannot_accumulate(cause: str) -> Unsupported:
    return Unsupported(
        f"The step cannot be accumulated, since it {cause}. That takes one backward pass, and then the update. "
        "Accumulate in the step itself, or save memory with checkpointing."
    )
