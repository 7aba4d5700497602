"""Counts the floating-point operations of matrix products, convolutions and attention. A multiply-add is two."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from bench_runner.specs.columns import ByColumn

# Operators that do such work too. Element-wise ones are left out by convention, and do not make a count partial.
_HEAVY = re.compile(
    r"fft|stft|rnn|lstm|gru|attention|transformer|conv(?!ert)|linear$|matmul|mm$|mv$|dot$|addr$|cdist|linalg_(?!vector_norm)"
)
_LIGHT_LIBRARIES = ("prim", "prims", "profiler", "c10d")


class _Witness(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def _convolution_backward(grad_shape: Any, x_shape: Any, weight_shape: Any, *rest: Any, out_shape: Any) -> int:
    """Each of the two gradients costs one forward pass. torch's own formula overlooks groups."""
    is_transposed, wanted = rest[4], rest[7]
    return int(conv_flop_count(x_shape, weight_shape, grad_shape, is_transposed) * sum(wanted[:2]))


def count_flops(step: Callable[[], object]) -> ByColumn:
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    with _Witness() as witness, FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    names = (str(operator).split(".") for operator in witness.seen if operator not in counter.flop_registry)
    uncounted = sorted(
        name if library == "aten" else f"{library}::{name}"
        for library, name in names
        if (_HEAVY.search(name) if library == "aten" else library not in _LIGHT_LIBRARIES)
    )
    return {
        "flops": float(counter.get_total_flops()),
        "flops_partial": bool(uncounted),
        "uncounted_operators": uncounted or None,
    }
