"""The types that a model computes in."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[..., Any]


def weights_to(module: nn.Module, dtype: torch.dtype) -> None:
    # Not module.to(dtype), which would also turn complex buffers into real ones.
    if dtype == torch.float16:
        module.half()
    elif dtype == torch.bfloat16:
        module.bfloat16()
    elif any(p.is_floating_point() and p.dtype != torch.float32 for p in module.parameters()):
        module.float()


def in_autocast(forward: Forward, device_type: str, dtype: torch.dtype, cache_enabled: bool = True) -> Forward:
    """Enters autocast on every call, as a user's loop does. Staying inside would keep cast weights cached."""

    class OfThread(threading.local):
        def __init__(self) -> None:
            # It holds the state that it must put back, so threads cannot share one.
            self.context = torch.autocast(device_type, dtype, cache_enabled=cache_enabled)

    of_thread = OfThread()

    def autocast_forward(*inputs: Tensor, **kwargs: Any) -> Any:
        with of_thread.context:
            return forward(*inputs, **kwargs)

    return autocast_forward


def placed(x: Any, dtype: torch.dtype, channels_last: bool = False) -> Any:
    """The input with the type and the very strides that a program was built for. Others would compile it again."""
    if not isinstance(x, Tensor):
        return x
    wanted = dtype if x.is_floating_point() else x.dtype
    layout = torch.channels_last if channels_last and x.dim() == 4 else torch.contiguous_format
    is_of_other_mode = x.is_inference() and not torch.is_inference_mode_enabled()
    if x.dtype is wanted and x.stride() == _strides(x.shape, layout) and not is_of_other_mode:
        return x
    return torch.empty(x.shape, dtype=wanted, device=x.device, memory_format=layout).copy_(x)


@lru_cache(maxsize=4096)
def _strides(shape: torch.Size, layout: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=layout).stride()


def taking(forward: Forward, dtype: torch.dtype, channels_last: bool = False) -> Forward:
    """Wraps `forward` to take inputs of any floating type and layout."""

    def placed_forward(*inputs: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs = {name: placed(x, dtype, channels_last) for name, x in kwargs.items()}
        return forward(*[placed(x, dtype, channels_last) for x in inputs], **kwargs)

    return placed_forward
