"""Counts a step's floating-point operations. Element-wise operators are left out by convention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bench_runner.core.columns import Figures
from bench_runner.measure import flop_formulas
from bench_runner.portable import switches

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
    return flop_formulas.convolution(x_shape, weight_shape, grad_shape, is_transposed) * sum(is_wanted[:2])


def _attention(query: Any, key: Any, value: Any, *rest: Any, out_shape: Any, **kwargs: Any) -> int:
    return flop_formulas.attention(query, key, value)


def _attention_backward(
    gradient: Any, query: Any, key: Any, value: Any, *rest: Any, out_shape: Any, **kwargs: Any
) -> int:
    return flop_formulas.attention_backward(query, key, value)


def _rnn_layer(x: Any, input_weights: Any, hidden_weights: Any, *rest: Any, out_shape: Any) -> int:
    return flop_formulas.rnn(x, [input_weights, hidden_weights])


def _rnn(x: Any, weights: Any, *rest: Any, out_shape: Any) -> int:
    """cuDNN takes all layers at once."""
    return flop_formulas.rnn(x, weights)


def _product(left: Any, right: Any, *rest: Any, out_shape: Any, **kwargs: Any) -> int:
    """Each element of the output sums over the left operand's last dimension."""
    return 2 * math.prod(out_shape) * left[-1]


def _added_product(added: Any, left: Any, right: Any, *rest: Any, out_shape: Any, **kwargs: Any) -> int:
    return _product(left, right, out_shape=out_shape)


def _summed_products(added: Any, left: Any, right: Any, *rest: Any, out_shape: Any, **kwargs: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def _twice(forward: Callable[..., int]) -> Callable[..., int]:
    return lambda *args, **kwargs: 2 * forward(*args, **kwargs)


aten = torch.ops.aten
# Each takes the shapes of its operator's tensors, and returns the operations.
_FORMULAS: dict[Any, Callable[..., int]] = {
    aten.mv: _product,
    aten.dot: _product,
    aten.vdot: _product,
    aten._int_mm: _product,
    aten._euclidean_dist: _product,
    aten._cdist_forward: _product,
    aten.addmv: _added_product,
    aten.addmv_: _added_product,
    aten.addmm_: _added_product,
    aten.baddbmm_: _added_product,
    aten._addmm_activation: _added_product,
    aten.addbmm: _summed_products,
    aten.addbmm_: _summed_products,
    aten.convolution_backward: _convolution_backward,
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    aten.mkldnn_rnn_layer: _rnn_layer,
    aten.mkldnn_rnn_layer_backward: _twice(_rnn_layer),
    aten._cudnn_rnn: _rnn,
    aten._cudnn_rnn_backward: _twice(_rnn),
    aten._fft_c2c: lambda x, axes, *_, out_shape: flop_formulas.fft(x, axes, is_real=False),
    aten._fft_r2c: lambda x, axes, *_, out_shape: flop_formulas.fft(x, axes, is_real=True),
    aten._fft_c2r: lambda x, axes, *_, out_shape: flop_formulas.fft(out_shape, axes, is_real=True),
}


def count_flops(step: Callable[[], object]) -> Figures:
    """Runs the step once. Returns its count, and the heavy operators for which there is no formula."""
    with (
        switches.no_fused_attention(),  # whose one operator hides a whole layer's products
        torch.compiler.set_stance("force_eager"),  # for a model that compiles parts of itself
        _SeenOperators() as operators,
        FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
    ):
        step()
    without_formula = [str(operator).split(".") for operator in operators.seen if operator not in counter.flop_registry]
    uncounted = []
    for library, name in without_formula:
        if library == "aten":
            if flop_formulas.HEAVY.search(name):
                uncounted.append(name)
        elif library not in _LIGHT_LIBRARIES:
            uncounted.append(f"{library}::{name}")
    uncounted.sort()
    return {
        "flops": float(counter.get_total_flops()),
        "flops_partial": bool(uncounted),
        "uncounted_operators": uncounted or None,
    }
