"""Puts a model and its inputs into a precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.experiment.config import Precision

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def cast_weights(module: nn.Module, precision: Precision) -> None:
    # Not module.to(dtype), which would also turn complex buffers into real ones.
    if precision.weights == "fp16":
        module.half()
    elif precision.weights == "bf16":
        module.bfloat16()
    elif any(p.is_floating_point() and p.dtype != torch.float32 for p in module.parameters()):
        module.float()


def cast_input(x: Tensor, precision: Precision) -> Tensor:
    return x.to(DTYPES[precision.weights]) if x.is_floating_point() else x


def with_autocast(
    forward: Callable[..., Any], precision: Precision, device_type: str, cache_enabled: bool = True
) -> Callable[..., Any]:
    """Enters autocast on every call, as a user's loop does. Staying inside would keep cast weights cached."""
    if precision.autocast is None:
        return forward
    context = torch.autocast(device_type, DTYPES[precision.autocast], cache_enabled=cache_enabled)

    def autocast_forward(*inputs: Tensor) -> Any:
        with context:
            return forward(*inputs)

    return autocast_forward
