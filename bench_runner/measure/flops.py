"""Counts the floating-point operations of products, convolutions, attention, RNNs and FFTs. A multiply-add is two."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from bench_runner.core.columns import Figures
from bench_runner.portable import switches

# Operators that do such work too. Element-wise ones are left out by convention, and do not make a count partial.
_HEAVY = re.compile(
    r"fft|stft|rnn|lstm|gru|attention|transformer|conv(?!ert)|linear$|matmul|mm$|mv$|dot$|addr$|cdist|linalg_(?!vector_norm)"
)
_LIGHT_LIBRARIES = ("prim", "prims", "profiler", "c10d")


class _SeenOperators(TorchDispatchMode):
    """Notes each operator that runs while it is active."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def _convolution_backward(grad_shape: Any, x_shape: Any, weight_shape: Any, *rest: Any, out_shape: Any) -> int:
    """Each of the two gradients costs one forward pass. torch's own formula overlooks groups."""
    is_transposed = rest[4]
    is_wanted = rest[7]  # for the gradients of the input, the weight and the bias
    return int(conv_flop_count(x_shape, weight_shape, grad_shape, is_transposed) * sum(is_wanted[:2]))


def _attention(query: Any, key: Any, value: Any, *rest: Any, out_shape: Any, **kwargs: Any) -> int:
    """The scores, and the weighted sum. A mask saves nothing, as in torch's formula for a GPU."""
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _attention_backward(
    gradient: Any, query: Any, key: Any, value: Any, *rest: Any, out_shape: Any, **kwargs: Any
) -> int:
    """The scores again, and two gradients for each of the two products."""
    return int(2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1]))


def _rnn_layer(x: Any, input_weights: Any, hidden_weights: Any, *rest: Any, out_shape: Any) -> int:
    return int(2 * math.prod(x[:-1]) * (math.prod(input_weights) + math.prod(hidden_weights)))


def _rnn(x: Any, weights: Any, *rest: Any, out_shape: Any) -> int:
    """cuDNN takes all layers at once. Each matrix is applied once to each position."""
    return int(2 * math.prod(x[:-1]) * sum(math.prod(shape) for shape in weights if len(shape) == 2))


def _twice(forward: Callable[..., int]) -> Callable[..., int]:
    return lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def _fft(signal: Any, axes: Any, factor: float) -> int:
    """By the usual convention, 5 N log2 N for complex numbers, and half of that for real ones."""
    return int(factor * math.prod(signal) * math.log2(math.prod(signal[axis] for axis in axes)))


aten = torch.ops.aten
# Each takes the shapes of its operator's tensors, and returns the operations.
_FORMULAS: dict[Any, Callable[..., int]] = {
    aten.convolution_backward: _convolution_backward,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten.mkldnn_rnn_layer: _rnn_layer,
    aten.mkldnn_rnn_layer_backward: _twice(_rnn_layer),
    aten._cudnn_rnn: _rnn,
    aten._cudnn_rnn_backward: _twice(_rnn),
    aten._fft_c2c: lambda x, axes, *_, out_shape: _fft(x, axes, 5),
    aten._fft_r2c: lambda x, axes, *_, out_shape: _fft(x, axes, 2.5),
    aten._fft_c2r: lambda x, axes, *_, out_shape: _fft(out_shape, axes, 2.5),
}


def count_flops(step: Callable[[], object]) -> Figures:
    """Runs the step once. Returns its count, and the heavy operators for which there is no formula."""
    with (
        switches.no_fused_attention(),  # whose one operator hides a whole layer's products
        _SeenOperators() as operators,
        FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
    ):
        step()
    without_formula = [str(operator).split(".") for operator in operators.seen if operator not in counter.flop_registry]
    uncounted = []
    for library, name in without_formula:
        if library == "aten":
            if _HEAVY.search(name):
                uncounted.append(name)
        elif library not in _LIGHT_LIBRARIES:
            uncounted.append(f"{library}::{name}")
    uncounted.sort()
    return {
        "flops": float(counter.get_total_flops()),
        "flops_partial": bool(uncounted),
        "uncounted_operators": uncounted or None,
    }
