"""Reads the setting that a script runs a module in."""

import os
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bench_runner.portable import switches
from bench_runner.portable.module_methods import TORCH_FOLDER
from bench_runner.portable.wrapping import replace
from bench_runner.scripts.recording.candidate import THREAD_VARIABLES, ScriptSetting

_HALVES: dict[torch.dtype, Literal["fp16", "bf16"]] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class SettingReader:
    def __init__(self, our_variables: dict[str, str | None], undoing: ExitStack) -> None:
        """`our_variables` are the values of THREAD_VARIABLES outside the script."""
        self._has_set_threads = any(os.environ.get(name) != our_variables[name] for name in THREAD_VARIABLES)
        set_num_threads = torch.set_num_threads

        def noting(count: int, /) -> None:
            self._has_set_threads |= not sys._getframe(1).f_code.co_filename.startswith(TORCH_FOLDER)
            set_num_threads(count)

        replace(undoing, torch, "set_num_threads", noting)

    def read(self, module: nn.Module, compiler: Any, inputs: Sequence[Tensor]) -> ScriptSetting:
        """Returns the setting of the present call."""
        weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        device = (weights or inputs)[0].device
        is_cuda = device.type == "cuda"
        return ScriptSetting(
            device=str(device).removesuffix(":0"),
            weights=_commonest_type(weights or inputs),
            autocast=_autocast_on(device.type),
            tf32=_tf32() if is_cuda else None,
            channels_last=any(map(_is_channels_last, weights)),
            cudnn_benchmark=is_cuda and torch.backends.cudnn.benchmark,
            compiled=_compile_option(compiler),
            threads=torch.get_num_threads() if self._has_set_threads else None,
        )


def mode_of(module: nn.Module) -> Hashable:
    """Returns what tells the present call from those in another mode, type or place. It is cheap."""
    weight = next(module.parameters(), None)
    place = None if weight is None else (weight.dtype, weight.device)
    return module.training, torch.is_grad_enabled(), _autocast_on("cpu"), _autocast_on("cuda"), place


def _autocast_on(device_type: str) -> Literal["fp16", "bf16"] | None:
    if not torch.is_autocast_enabled(device_type):
        return None
    return _HALVES.get(torch.get_autocast_dtype(device_type))


def _commonest_type(tensors: Sequence[Tensor]) -> str:
    counts: Counter[str] = Counter(fp32=0)
    for tensor in tensors:
        if tensor.is_floating_point():
            counts[_HALVES.get(tensor.dtype, "fp32")] += tensor.numel()
    return max(counts, key=counts.__getitem__)


def _tf32() -> bool | None:
    if hasattr(torch.backends, "fp32_precision"):
        matmul, convolution, _ = (name != "ieee" for name in switches.fp32_precisions("cuda").values())
    else:  # before torch 2.9
        matmul = torch.backends.cuda.matmul.allow_tf32
        convolution = torch.backends.cudnn.allow_tf32
    if matmul:
        return True
    return None if convolution else False


def _is_channels_last(weight: Tensor) -> bool:
    if weight.dim() != 4 or weight.layout != torch.strided:
        return False
    return weight.stride(1) == 1 and weight.stride(3) > 1


def _compile_option(compiler: Any) -> str | None:
    """Returns None also for another back end than Inductor, which has no config."""
    get_config = getattr(compiler, "get_compiler_config", None)
    config = get_config and get_config()
    if not config:
        return None
    if config.get("max_autotune"):
        return "compile_max_autotune"
    if config.get("triton.cudagraphs"):
        return "compile_reduce_overhead"
    return "compile"
