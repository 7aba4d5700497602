"""Sees the stages of a step that is not ours, and keeps autocast out of its backward passes and updates."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench_runner.devices.device import Device


class StepWatch:
    """Hooks into autograd and all optimizers, for the rest of the process."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._type = device.torch_device.type
        self._spans: dict[str, list[tuple[Any, Any]]] = {"forward": [], "backward": [], "optimizer": []}
        self._updating: list[tuple[Any, bool]] = []  # each update under way: its start, and whether autocast was on
        self.losses: list[Tensor] = []
        self.optimizers: dict[int, Optimizer] = {}
        self.updates = 0  # in this step
        self.has_computed_gradients = False
        self.has_applied_gradients = False  # whether an optimizer had any to step on
        self._calls: list[Any] = []  # of the model's modules that are under way, each with its start
        self.after_backward: Callable[[], None] = lambda: None
        self.before_update: Callable[[Optimizer], None] = lambda _: None
        self.after_update: Callable[[Optimizer], None] = lambda _: None
        self._backward = torch.autograd.backward
        self._grad = torch.autograd.grad
        torch.autograd.backward = self._watched_backward
        torch.autograd.grad = self._watched_grad
        register_optimizer_step_pre_hook(self._begin_update)
        register_optimizer_step_post_hook(self._end_update)
        self._is_in_backward = False

    def time_forward_of(self, modules: Iterable[nn.Module]) -> None:
        """Counts these modules' calls as the forward stage."""
        for module in modules:
            if module._compiled_call_impl:  # The compiler would trace a hook.
                module._compiled_call_impl = partial(self._timed_call, module._compiled_call_impl)
            else:
                module.register_forward_pre_hook(self._begin_call)
                module.register_forward_hook(self._end_call, always_call=True)

    def _timed_call(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin_call()
        try:
            return call(*args, **kwargs)
        finally:
            self._end_call()

    def _begin_call(self, *_: Any) -> None:
        self._calls.append(self._device.mark())

    def _end_call(self, *_: Any) -> None:
        start = self._calls.pop()
        # Checkpointing and closures call the model too.
        if not (self._calls or self._is_in_backward or self._updating):
            self._spans["forward"].append((start, self._device.mark()))

    def _watched_grad(self, *args: Any, **kwargs: Any) -> Any:
        self.has_computed_gradients = True
        return self._grad(*args, **kwargs)

    def begin(self) -> None:
        """Forgets the last step."""
        self.losses = []
        self.updates = 0
        self._updating = []
        for spans in self._spans.values():
            spans.clear()

    def seconds(self) -> dict[str, float]:
        """Returns the last step's time in each stage. The device must be idle."""
        return {stage: sum(self._device.between(*pair) for pair in spans) for stage, spans in self._spans.items()}

    def _watched_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # Checkpointing starts one within another.
            return self._backward(tensors, *args, **kwargs)
        start = self._device.mark()
        self._is_in_backward = True
        self.has_computed_gradients = True
        try:
            with torch.autocast(self._type, enabled=False):
                self._backward(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        if not (self._updating or self._calls):  # A closure's time is the optimizer's.
            self._spans["backward"].append((start, self._device.mark()))
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        self.losses += [x.detach() for x in roots if x.numel() == 1]
        self.after_backward()
        return None

    def _begin_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._updating.append((self._device.mark(), torch.is_autocast_enabled(self._type)))
        if not isinstance(optimizer, torch.optim.LBFGS):  # which calls the model
            torch.set_autocast_enabled(self._type, False)
        self.before_update(optimizer)

    def _end_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        start, was_enabled = self._updating.pop()
        torch.set_autocast_enabled(self._type, was_enabled)
        torch.clear_autocast_cache()  # which holds casts of the old weights
        if not self._updating:  # One optimizer may step another.
            self._spans["optimizer"].append((start, self._device.mark()))
            self.optimizers[id(optimizer)] = optimizer
            self.updates += 1
            if not self.has_applied_gradients:
                weights = (weight for group in optimizer.param_groups for weight in group["params"])
                self.has_applied_gradients = any(weight.grad is not None for weight in weights)
            self.after_update(optimizer)
