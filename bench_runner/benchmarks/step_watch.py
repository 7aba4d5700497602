"""Sees the backward passes and the updates inside a step that is not ours, and keeps autocast out of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench_runner.devices.device import Device


class StepWatch:
    """It stays in place for the rest of the process."""

    def __init__(self, device: Device) -> None:
        self._device, self._type = device, device.torch_device.type
        self._spans: dict[str, list[tuple[Any, Any]]] = {"backward": [], "optimizer": []}
        self._updating: list[tuple[Any, bool]] = []
        self.losses: list[Tensor] = []
        self.optimizers: dict[int, Optimizer] = {}
        self.updates = 0  # in this step
        self.after_backward: Callable[[], None] = lambda: None
        self.before_update: Callable[[Optimizer], None] = lambda _: None
        self.after_update: Callable[[Optimizer], None] = lambda _: None
        self._backward, torch.autograd.backward = torch.autograd.backward, self._watched_backward
        register_optimizer_step_pre_hook(self._begin_update)
        register_optimizer_step_post_hook(self._end_update)
        self._depth = 0

    def begin(self) -> None:
        self.losses, self.updates, self._updating = [], 0, []
        for spans in self._spans.values():
            spans.clear()

    def seconds(self) -> dict[str, float]:
        """Of the last step, once the device is idle."""
        return {stage: sum(self._device.between(*pair) for pair in spans) for stage, spans in self._spans.items()}

    def _watched_backward(self, tensors: Any, *given: Any, **named: Any) -> None:
        if self._depth:  # Checkpointing starts one within another.
            return self._backward(tensors, *given, **named)
        start, self._depth = self._device.mark(), 1
        try:
            with torch.autocast(self._type, enabled=False):
                self._backward(tensors, *given, **named)
        finally:
            self._depth = 0
        if not self._updating:  # A closure's time is the optimizer's.
            self._spans["backward"].append((start, self._device.mark()))
        self.losses += [x.detach() for x in ([tensors] if isinstance(tensors, Tensor) else tensors) if x.numel() == 1]
        self.after_backward()
        return None

    def _begin_update(self, optimizer: Optimizer, given: Any, named: Any) -> None:
        self._updating.append((self._device.mark(), torch.is_autocast_enabled(self._type)))
        if not isinstance(optimizer, torch.optim.LBFGS):  # which calls the model
            torch.set_autocast_enabled(self._type, False)
        self.before_update(optimizer)

    def _end_update(self, optimizer: Optimizer, given: Any, named: Any) -> None:
        start, was_enabled = self._updating.pop()
        torch.set_autocast_enabled(self._type, was_enabled)
        torch.clear_autocast_cache()  # which holds casts of the old weights
        if not self._updating:  # One optimizer may step another.
            self._spans["optimizer"].append((start, self._device.mark()))
            self.optimizers[id(optimizer)] = optimizer
            self.updates += 1
            self.after_update(optimizer)
