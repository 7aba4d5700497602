"""Puts a model and its inputs into a precision."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.config.precision import Precision
from bench_runner.models.operators import watching_operators
from bench_runner.models.state import state_kept
from bench_runner.portable.precision import in_autocast, weights_to
from bench_runner.status import Unsupported

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MOVES_ONLY = re.compile(r"_to_copy|to|copy_|clone|cat|stack|detach|_unsafe_view|(new_)?(empty|zeros|ones|full).*")
_TAKES_TF32 = re.compile(r".*(mm|matmul|conv|rnn|attention|linear|mv|transformer).*")


class _TookEffect(Exception):
    """Ends a call at the first operator that computes in the precision."""


def cast_weights(module: nn.Module, precision: Precision) -> None:
    weights_to(module, DTYPES[precision.weights])


def cast_input(x: Tensor, precision: Precision) -> Tensor:
    if x.is_floating_point():
        return x.to(DTYPES[precision.weights])
    return x


def with_autocast(
    forward: Callable[..., Any], precision: Precision, device_type: str, cache_enabled: bool = True
) -> Callable[..., Any]:
    """`forward` under the precision's autocast, if it has one."""
    if precision.autocast is None:
        return forward
    return in_autocast(forward, device_type, DTYPES[precision.autocast], cache_enabled)


def prove_precision(module: nn.Module, call: Callable[[], Any], precision: Precision, may_cut: bool = True) -> None:
    """Raises Unsupported unless an operator computes in the precision. With `may_cut` the call ends at the first."""
    dtype_name = precision.computes_in
    if dtype_name == "fp32" and not precision.tf32:
        return
    took_effect = False

    def on_operator(operator: Any, tensors: list[Tensor]) -> None:
        nonlocal took_effect
        if _computes_in(dtype_name, operator, tensors):
            took_effect = True
            if may_cut:
                raise _TookEffect

    try:
        with (
            state_kept(module),
            torch.random.fork_rng([]),
            torch.compiler.set_stance("force_eager"),
            watching_operators(on_operator),
        ):
            call()
    except Exception:  # TorchScript wraps _TookEffect in an error of its own.
        if not (took_effect and may_cut):
            raise
    if took_effect:
        return
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    if is_scripted and precision.autocast:
        cause = "tracing adds no casts to a model that is TorchScript already. Try optimize=default"
    else:
        cause = "the model has no operator that it applies to, or keeps itself in fp32"
    label = "TF32" if dtype_name == "fp32" else dtype_name
    raise Unsupported(f"Nothing was computed in {label}: {cause}.")


def _computes_in(dtype_name: str, operator: Any, tensors: list[Tensor]) -> bool:
    """Whether an operator does arithmetic on that type. For fp32, only the operators that can use TF32 count."""
    name = operator.__name__.partition(".")[0]
    if getattr(operator, "is_view", False) or _MOVES_ONLY.fullmatch(name):
        return False
    if dtype_name == "fp32" and not _TAKES_TF32.fullmatch(name):
        return False
    return any(x.dtype == DTYPES[dtype_name] for x in tensors)
