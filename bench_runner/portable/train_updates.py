"""Changes a script's updates from outside: the optimizer's kernel, and fp16's loss scale."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench_runner.portable.wrapping import replace

# GradScaler starts at 2**16, and skips the first steps while it comes down, which the script's own run does not.
_FIRST_SCALE = 2.0**10
_GROWTH_INTERVAL = 2000


def takes_kernel(group: dict[str, Any], kernel: str) -> bool:
    """Returns whether a group of an optimizer has that kernel, and leaves the choice open."""
    if kernel not in group or group.get("fused") or group.get("foreach") is not None:
        return False
    if group.get("differentiable") or group.get("capturable") or isinstance(group.get("lr"), Tensor):
        return False
    return all(type(weight.data) is Tensor and weight.is_floating_point() for weight in group["params"])


class OptimizerKernel:
    """A group names the kernel only during its step, so that a checkpoint resumes in the plain script too."""

    def __init__(self, kernel: str, undoing: ExitStack) -> None:
        self._kernel = kernel
        self._changed: weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], Any]]]
        self._changed = weakref.WeakKeyDictionary()
        undoing.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undoing.callback(register_optimizer_step_post_hook(self._after_step).remove)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if is_dynamo_compiling():
            return
        if optimizer not in self._changed:
            self._changed[optimizer] = []
            optimizer.register_state_dict_post_hook(_with_steps_on_host)
        for group in optimizer.param_groups:
            if not takes_kernel(group, self._kernel):
                continue
            if self._kernel == "fused" and not all(_prepare_to_fuse(optimizer, weight) for weight in group["params"]):
                continue
            self._changed[optimizer].append((group, group[self._kernel]))
            group[self._kernel] = True

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if is_dynamo_compiling():
            return
        changed = self._changed.get(optimizer)
        while changed:
            group, value = changed.pop()
            group[self._kernel] = value


def _prepare_to_fuse(optimizer: Optimizer, weight: Tensor) -> bool:
    """Returns whether the weight can be fused. That kernel reads raw memory, so all must have the same layout."""
    state = optimizer.state.get(weight, {})
    step = state.get("step")
    if isinstance(step, Tensor) and step.device != weight.device:  # as after resuming
        state["step"] = step.to(weight.device)
    is_dense = weight.is_contiguous() or (weight.dim() == 4 and weight.is_contiguous(memory_format=torch.channels_last))
    others = [x for x in (weight.grad, *state.values()) if isinstance(x, Tensor) and x.dim()]
    return is_dense and all(not x.is_sparse and x.stride() == weight.stride() for x in others)


def _with_steps_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        if group.get("fused") or group.get("capturable"):
            continue
        for key in group["params"]:
            state = saved["state"].get(key, {})
            if isinstance(state.get("step"), Tensor) and not state["step"].is_cpu:
                saved["state"][key] = state | {"step": state["step"].cpu()}


class LossScale:
    """Scales each backward pass and unscales its result at once, so that the script clips the true gradients.

    After an overflow the step has no gradients, and an optimizer then leaves the weights as they are.
    """

    def __init__(self, undoing: ExitStack) -> None:
        self.scale = _FIRST_SCALE
        self._good_steps = 0
        self._has_overflowed = False
        self._weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        undoing.callback(register_optimizer_step_post_hook(self._after_step).remove)
        add_group = Optimizer.add_param_group

        def add_and_follow(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            add_group(optimizer, param_group)
            self.follow(optimizer.param_groups[-1]["params"])

        replace(undoing, Optimizer, "add_param_group", add_and_follow)

    def follow(self, weights: Iterable[Tensor]) -> None:
        self._weights.update({id(weight): weight for weight in weights})

    def backward(self, run: Callable[[Sequence[Tensor | None]], Any], gradients: Sequence[Tensor | None]) -> Any:
        """`run` makes the pass from those gradients of its roots."""
        scale = self.scale
        earlier = self._gradients()
        if earlier:
            torch._foreach_mul_(earlier, scale)  # A power of two loses nothing.
        result = run(tuple(None if x is None else x * scale for x in gradients))
        scaled = self._gradients()
        if not scaled:
            return result
        torch._foreach_mul_(scaled, 1 / scale)
        norms = [x.to(scaled[0].device) for x in torch._foreach_norm(scaled, 1)]
        if not torch.stack(norms).isfinite().all():
            self._has_overflowed = True
            self._good_steps = 0
            self.scale = scale / 2
        if self._has_overflowed:
            for weight in self._weights.values():
                weight.grad = None
        return result

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]

    def _after_step(self, *_: object) -> None:
        self._has_overflowed = False
        self._good_steps += 1
        if self._good_steps % _GROWTH_INTERVAL == 0:
            self.scale *= 2
