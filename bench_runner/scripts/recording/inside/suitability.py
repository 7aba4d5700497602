"""Which modules and calls can be replayed, and then sped up. An obstacle is a clause that follows a module's name."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from bench_runner.core.limits import MAX_RECORDED_CALL_BYTES, MAX_RECORDED_WEIGHT_BYTES
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.outputs import members_of

_MIB = 2**20
_DEEPEST = 8


def unwrapped(module: nn.Module) -> tuple[nn.Module, object | None]:
    """Returns the module without DDP, DataParallel and torch.compile, and what has compiled it, if anything."""
    compiler = None
    while True:
        attributes = vars(module)
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif type(module).__name__ == "OptimizedModule":
            compiler = module
            module = module.get_submodule("_orig_mod")
        else:
            compiled = (attributes.get("_compiled_call_impl"), attributes.get("forward"))
            return module, next((each for each in compiled if hasattr(each, "get_compiler_config")), compiler)


def is_a_model(module: nn.Module) -> bool:
    """Returns False for a loss, a metric, and a layer of torch's that has no weights, such as an activation."""
    if any(kind.__name__.endswith(("Loss", "Criterion", "Metric")) for kind in type(module).__mro__):
        return False
    is_torchs = all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules())
    return has_weights(module) or not is_torchs


def has_matrix_products(module: nn.Module) -> bool:
    """Returns False for a layer such as a norm or an embedding, which no setting makes faster on its own."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return any(nn.parameter.is_lazy(weight) or weight.dim() > 1 for weight in weights)


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def weights_obstacle(module: nn.Module) -> str | None:
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    if any(weight.dtype == torch.float64 for weight in weights):
        return "has its weights in float64, which no setting computes in. Cast it with .float()"
    devices = {str(weight.device) for weight in weights}
    if len(devices) > 1 or not all(device.startswith(("cpu", "cuda")) for device in devices):
        return f"has its weights on {' and '.join(sorted(devices))}. Put it on the CPU or on one GPU"
    if sum(weight.numel() * weight.element_size() for weight in weights) > MAX_RECORDED_WEIGHT_BYTES:
        return f"has more than the limit of {MAX_RECORDED_WEIGHT_BYTES // 2**30} GiB of weights. Use model=custom"
    return None


def input_obstacle(tensors: Sequence[Tensor]) -> str | None:
    if not tensors:
        return "takes no tensor"
    for x in tensors:
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested or x.is_meta:
            return "takes a tensor that is sparse, nested or of a subclass"
    return None


def size_obstacle(tensors: Sequence[Tensor]) -> str | None:
    nbytes = sum(x.nbytes for x in tensors)
    if nbytes <= MAX_RECORDED_CALL_BYTES:
        return None
    return (
        f"is given {nbytes / _MIB:,.0f} MiB in one call, and the limit is {MAX_RECORDED_CALL_BYTES // _MIB} MiB. "
        "Give the script a smaller batch or input"
    )


def output_obstacle(output: Any) -> str | None:
    if not tensors_within(output):
        return "returns no tensor"
    if _holds_text_or_arrays(output, _DEEPEST):
        return "returns text or NumPy arrays"
    return None


def _holds_text_or_arrays(value: Any, depth: int) -> bool:
    if isinstance(value, str | numpy.ndarray):
        return True
    is_container = isinstance(value, dict | list | tuple)
    return is_container and depth > 0 and any(_holds_text_or_arrays(part, depth - 1) for _, part in members_of(value))
