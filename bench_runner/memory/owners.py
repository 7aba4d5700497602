"""Tells which blocks of memory are weights, gradients, optimizer state and inputs."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn, profiler
from torch.utils._pytree import tree_leaves

from bench_runner.core.memory_parts import Part
from bench_runner.models.state import stored_parts

GRADIENT = "gradient at "  # starts the name of a mark in the profile, and its address follows


class Owners:
    """Finds modules and optimizers among all live objects, since a user's own step may keep them anywhere."""

    def __init__(self, inputs: Callable[[], Iterable[object]], device: torch.device) -> None:
        live = [value for value in gc.get_objects() if issubclass(type(value), nn.Module | torch.optim.Optimizer)]
        # Some may be only half built, so their attributes are read with care.
        module_attributes = [vars(value) for value in live if isinstance(value, nn.Module)]
        self._optimizers = [value for value in live if isinstance(value, torch.optim.Optimizer)]
        self._weights = [
            weight for attributes in module_attributes for weight in _tensors(attributes.get("_parameters"))
        ]
        self._buffer_dicts = [attributes.get("_buffers") for attributes in module_attributes]
        self._inputs = inputs
        self._device = device

    def blocks(self) -> dict[int, tuple[Part, int]]:
        """Returns the part and the size of each block whose owner is known, by address."""
        buffers = [buffer for by_name in self._buffer_dicts for buffer in _tensors(by_name)]
        optimizer_state = [[optimizer.param_groups, list(optimizer.state.values())] for optimizer in self._optimizers]
        values_by_part: dict[Part, Iterable[object]] = {  # A block that is in several belongs to the last.
            "inputs": self._inputs(),
            "optimizer": tree_leaves(optimizer_state),
            "gradients": [weight.grad for weight in self._weights if weight.is_leaf],
            "weights": [*self._weights, *buffers],
        }
        blocks = {}
        for part, values in values_by_part.items():
            for value in values:
                if isinstance(value, Tensor) and value.device == self._device:
                    for storage in _storages(value):
                        blocks[storage.data_ptr()] = (part, storage.nbytes())
        return blocks

    @contextmanager
    def marking_gradients(self) -> Iterator[None]:
        """Writes each gradient's address into the profile as it is made, since it is freed again within the step."""

        def mark(weight: Tensor) -> None:
            if weight.grad is None:
                return
            for storage in _storages(weight.grad):
                with profiler.record_function(f"{GRADIENT}{storage.data_ptr()}"):
                    pass

        with ExitStack() as hooks:
            for weight in self._weights:
                if weight.requires_grad and weight.is_leaf and not nn.parameter.is_lazy(weight):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(mark))
            yield


def _tensors(by_name: dict[str, Tensor | None] | None) -> list[Tensor]:
    if not by_name:
        return []
    return [tensor for _, tensor in by_name.items() if tensor is not None]


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    """Returns the storages of a tensor's values. A subclass, such as a quantized weight, has inner tensors."""
    return [
        part.untyped_storage()
        for part in stored_parts(tensor)
        if type(part) in (Tensor, nn.Parameter) and torch._C._has_storage(part)
    ]
