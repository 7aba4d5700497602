"""Stops a script as soon as it is known to train. It follows gradients, so it needs to see no call of a module."""

import functools
import gc
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from bench_runner.portable.wrapping import hide_frame, replace, uncompiled, wholly_uncompiled
from bench_runner.scripts.agent import AgentContext


class TrainingWatch:
    """A script trains if a backward pass has reached weights, which then change or are given to an optimizer's step."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._sums = WeakIdKeyDictionary()  # of each weight that a backward pass has reached, as it was then
        self._startup_s: float | None = None
        self._trains = False
        self._undoing = ExitStack()
        self._watch_backward()
        self._watch_loading()
        self._undoing.callback(register_optimizer_step_pre_hook(self._on_step).remove)

    def detach(self) -> None:
        self._undoing.close()

    def training_startup_s(self) -> float | None:
        """Returns the time from the launch to the first backward pass, or None if the script does not train."""
        if self._trains or self._have_weights_changed() or self._is_accumulating():
            return self._startup_s
        return None

    def _watch_backward(self) -> None:
        original = vars(torch.autograd)["_engine_run_backward"]

        @uncompiled
        @functools.wraps(original)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                self._on_backward(outputs)
            try:
                return original(outputs, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        replace(self._undoing, torch.autograd, "_engine_run_backward", run_backward)

    def _watch_loading(self) -> None:
        """A script may take gradients of one checkpoint after another."""
        original = nn.Module.load_state_dict

        @functools.wraps(original)
        def load_state_dict(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._have_weights_changed():
                self._stop()
            self._sums.clear()
            return original(module, *args, **kwargs)

        replace(self._undoing, nn.Module, "load_state_dict", load_state_dict)

    @wholly_uncompiled
    def _on_backward(self, outputs: Iterable[object]) -> None:
        if torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling():  # Values cannot be read.
            return
        if self._have_weights_changed():
            self._stop()
        for weight in _weights_behind(outputs):
            if weight not in self._sums:
                self._sums[weight] = sum_of(weight.detach())
        if self._sums and self._startup_s is None:
            self._startup_s = time.monotonic() - self._context.launched_s
            self._context.note_call()

    @uncompiled
    def _on_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if not is_dynamo_compiling() and self._holds_weights(optimizer):
            self._stop()

    @wholly_uncompiled
    def _stop(self) -> None:
        self._trains = True
        self._context.stop()

    @wholly_uncompiled
    def _holds_weights(self, optimizer: Optimizer) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(weight in self._sums for group in groups for weight in group["params"])

    def _have_weights_changed(self) -> bool:
        return any(sum_of(weight.detach()) != before for weight, before in list(self._sums.items()))

    def _is_accumulating(self) -> bool:
        """Returns whether the time ran out between a backward pass and an optimizer's first step."""
        if not (self._sums and self._context.is_due()):
            return False
        return any(issubclass(type(value), Optimizer) and self._holds_weights(value) for value in gc.get_objects())


def sum_of(weight: Tensor) -> str:
    """Returns a sum of some values. It is the same on any device, and with any number of threads."""
    if hasattr(weight, "to_local"):  # Reading a whole DTensor would wait for the other ranks.
        weight = weight.to_local()
    weight = weight.to_dense()
    if not weight.untyped_storage().size():  # FSDP frees its full weights between steps.
        return ""
    values = weight.reshape(-1)
    some = values[:: (len(values) // 256) | 1]
    return repr(sum(some.tolist()))


def _weights_behind(outputs: Iterable[object]) -> Iterator[Tensor]:
    """Yields the parameters in the graph of these outputs."""
    nodes = [getattr(output, "grad_fn", None) for output in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and not leaf.is_meta and not isinstance(leaf, FakeTensor):
            yield leaf
        nodes += [following for following, _ in node.next_functions]
