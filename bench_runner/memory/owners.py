"""Tells which blocks of memory are weights, gradients, optimizer state and inputs."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn, profiler
from torch.utils._pytree import tree_leaves

from bench_runner.core.memory_parts import Part
from bench_runner.models.state import stored_parts

GRADIENT = "gradient at "


class Owners:
    """Finds modules and optimizers among all live objects, since a user's own step may keep them anywhere."""

    def __init__(self, inputs: Callable[[], Iterable[object]], device: torch.device) -> None:
        found = [one for one in gc.get_objects() if issubclass(type(one), nn.Module | torch.optim.Optimizer)]
        modules = [vars(one) for one in found if isinstance(one, nn.Module)]
        self._optimizers = [one for one in found if isinstance(one, torch.optim.Optimizer)]
        self._weights = [x for own in modules for x in _tensors(own.get("_parameters"))]
        self._buffers = [own.get("_buffers") for own in modules]
        self._inputs, self._device = inputs, device

    def blocks(self) -> dict[int, tuple[Part, int]]:
        """By address, each with its size."""
        tensors: dict[Part, Iterable[object]] = {
            "inputs": self._inputs(),
            "optimizer": tree_leaves([[one.param_groups, [*one.state.values()]] for one in self._optimizers]),
            "gradients": [weight.grad for weight in self._weights if weight.is_leaf],
            "weights": [*self._weights, *(x for own in self._buffers for x in _tensors(own))],
        }
        return {
            storage.data_ptr(): (part, storage.nbytes())
            for part, own in tensors.items()
            for x in own
            if isinstance(x, Tensor) and x.device == self._device
            for storage in _storages(x)
        }

    @contextmanager
    def marking_gradients(self) -> Iterator[None]:
        """A gradient is freed within the step, so its address is written into the profile when it is there."""

        def mark(weight: Tensor) -> None:
            for storage in () if weight.grad is None else _storages(weight.grad):
                with profiler.record_function(f"{GRADIENT}{storage.data_ptr()}"):
                    pass

        with ExitStack() as hooks:
            for weight in self._weights:
                if weight.requires_grad and weight.is_leaf and not nn.parameter.is_lazy(weight):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(mark))
            yield


def _tensors(by_name: dict[str, Tensor | None] | None) -> list[Tensor]:
    return [x for _, x in by_name.items() if x is not None] if by_name else []


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    """None for a subclass that keeps its values in other tensors, such as a quantized weight."""
    plain = [x for x in stored_parts(tensor) if type(x) in (Tensor, nn.Parameter) and torch._C._has_storage(x)]
    return [x.untyped_storage() for x in plain]
