"""A call that is kept, to be made again in a forked copy of the script."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.portable.outermost import ModuleCall
from bench_runner.profiling.findings.inside.arguments import OpaqueArgumentError, map_tensors, tensors

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_BYTES = 32 * 2**20


@dataclass(kw_only=True)
class Example:
    module: "weakref.ref[nn.Module]"  # The script decides when a model's memory is freed.
    method: str
    inputs: Inputs
    elements: int
    has_grad: bool
    is_inference_mode: bool
    autocast: torch.dtype | None
    duration_s: float = 0.0

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Sets this thread's modes to those of the call."""
        autocast = torch.autocast("cpu", self.autocast, enabled=self.autocast is not None)
        with torch.inference_mode(self.is_inference_mode), torch.set_grad_enabled(self.has_grad), autocast:
            yield

    def changed(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        return map_tensors(change, self.inputs)


def keep(call: ModuleCall) -> Example | None:
    """Returns a copy of the call, or None unless its inputs are plain values of a modest size on the CPU."""
    inputs = (call.args, call.kwargs)
    found = tensors(inputs)
    if not found or sum(tensor.nbytes for tensor in found) > _MOST_BYTES:
        return None
    try:
        inputs = map_tensors(_copy, inputs)
    except OpaqueArgumentError:
        return None
    autocast = None
    if torch.is_autocast_enabled("cpu"):
        autocast = torch.get_autocast_dtype("cpu")
    return Example(
        module=weakref.ref(call.module),
        method=call.method,
        inputs=inputs,
        elements=found[0].numel(),
        has_grad=torch.is_grad_enabled(),
        is_inference_mode=torch.is_inference_mode_enabled(),
        autocast=autocast,
    )


def _copy(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or type(tensor) not in (Tensor, nn.Parameter):
        raise OpaqueArgumentError
    return tensor.detach().clone()
