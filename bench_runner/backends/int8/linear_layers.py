"""int8 for PyTorch's modes through torchao's `quantize_`, which takes `nn.Linear` and needs no export."""

import copy
import re
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao import quantization
from torchao.quantization import MappingType, PerRow, PerTensor
from torchao.utils import should_reduce_range

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.context import Inputs
from bench_runner.backends.int8.repair import Int8Search
from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.workload import Workload
from bench_runner.models.operators import watching_operators
from bench_runner.models.state import state_kept
from bench_runner.status import Unsupported

_PRODUCT = re.compile(r"_int_mm|out_dtype|.*convolution|(add|b|badd)?b?mm|.*attention.*|.*rnn.*|.*lstm.*")
_FEW_ROWS = 16  # cuBLAS needs more rows of input than this,
_MULTIPLE = 8  # and sizes that are multiples of this.
Ranges = dict[str, tuple[float, float, int]]  # each layer's least and greatest input, and its number of dimensions


def quantize(job: QuantizationJob, module: nn.Module, workload: Workload) -> nn.Module:
    """Quantizes the module's linear layers in place, and returns it."""
    context = job.context
    inputs = workload.example.tensors
    samples = cache(partial(context.calibration_for, workload))
    name = context.name_of(module)
    # Not the subclass in nn.MultiheadAttention, which is never called.
    layers = [path for path, layer in module.named_modules() if _is_linear(layer)]
    is_weights_only = job.config.precision.quantize == "int8_weights"
    if layers and job.device_type == "cuda" and not is_weights_only:
        layers = taken_by_cublas(module, layers, min(workload.calls, key=lambda call: call.size).tensors)
        if not layers:
            raise Unsupported(
                f"On a GPU, an int8 layer needs more than {_FEW_ROWS} rows of input, and sizes that are multiples of "
                f"{_MULTIPLE}. No linear layer here has both. Try a larger batch_size, or optimize=tensorrt."
            )
    ranges = None
    calibrating_s = 0.0
    if job.config.precision.quantize == "int8":
        entry = context.measurement_cache.get(f"ranges-{name}", lambda _: _ranges(module, layers, samples()))
        ranges = entry.facts
        calibrating_s = entry.seconds
        layers = list(ranges)

    def converted(model: nn.Module, float_layers: Collection[str]) -> nn.Module:
        for path in layers:
            if path not in float_layers:
                layer = model.get_submodule(path)
                if is_weights_only:
                    recipe = quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
                else:
                    recipe = _recipe(ranges[path] if ranges else None, layer.weight)
                quantization.quantize_(layer, recipe)
        return model

    def trial(float_layers: Collection[str]) -> nn.Module:
        weights = {id(weight): weight for weight in module.parameters()}  # which quantizing replaces, and leaves whole
        return converted(copy.deepcopy(module, weights), float_layers)

    choice = Int8Search(job.config, context, module, name_for(name, workload.shapes), layers, samples, trial).choose()
    start = time.perf_counter()
    converted(module, choice.float_layers)
    job.note_int8(choice, calibrating_s + time.perf_counter() - start)
    quantized_name = name_for(name, is_weights_only, ranges, choice.float_layers)
    context.quantized_names[module] = quantized_name
    weights_only = [path for path in layers if is_weights_only and path not in choice.float_layers]
    types = context.measurement_cache.get(f"types-{quantized_name}", lambda _: _types(module, inputs, weights_only))
    job.note_types(types.facts)
    return module


def taken_by_cublas(module: nn.Module, layers: list[str], inputs: Inputs) -> list[str]:
    """Returns the layers that cuBLAS multiplies in int8.

    torchao would multiply in the others on the CPU, or in fp32, and still round their values.
    """
    refused: set[str] = set()

    def see(path: str, layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        has_few_rows = inputs[0].numel() <= _FEW_ROWS * layer.in_features
        if has_few_rows or layer.in_features % _MULTIPLE or layer.out_features % _MULTIPLE:
            refused.add(path)

    _watch(module, layers, see, [inputs])
    return [path for path in layers if path not in refused]


def _watch(module: nn.Module, layers: list[str], see: Callable[..., None], batches: list[Inputs]) -> None:
    """Runs the module on the batches, and calls `see` with each layer's path, the layer and its inputs."""
    with state_kept(module), ExitStack() as hooks:
        for path in layers:
            hooks.enter_context(module.get_submodule(path).register_forward_pre_hook(partial(see, path)))
        for batch in batches:
            module(*(x.clone() for x in batch))


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _recipe(seen: tuple[float, float, int] | None, weight: Any) -> Any:
    """Returns torchao's config for one layer: static for the range that was `seen`, or else dynamic."""
    options: dict[str, Any] = {"set_inductor_config": False}  # which would switch TF32 on, among other things
    options["reduce_range"] = should_reduce_range(weight.device)
    if seen is None:
        return quantization.Int8DynamicActivationInt8WeightConfig(version=2, **options)
    low, high, rank = seen
    levels = 128 if options["reduce_range"] else 256
    step = max(high - low, torch.finfo().eps) / (levels - 1)
    scale = torch.full((1,) * rank, step, device=weight.device)
    zero = torch.full((1,) * rank, round(-low / step) - levels // 2, dtype=torch.int8, device=weight.device)
    return quantization.Int8StaticActivationInt8WeightConfig(
        scale, zero, [PerTensor(), PerRow()], MappingType.ASYMMETRIC, **options
    )


def _ranges(module: nn.Module, layers: list[str], batches: list[Inputs]) -> Ranges:
    """Returns the range of each layer's input.

    It leaves out a layer whose inputs differ in their number of dimensions, since torchao's scale fits only one.
    """
    ranges: Ranges = {}
    mixed: set[str] = set()

    def see(path: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        low, high, rank = ranges.get(path, (0.0, 0.0, x.ndim))
        ranges[path] = min(low, float(x.min())), max(high, float(x.max())), rank
        if x.ndim != rank:
            mixed.add(path)

    _watch(module, layers, see, batches)
    return {path: seen for path, seen in ranges.items() if path not in mixed}


def _types(module: nn.Module, inputs: Inputs, weights_only: list[str]) -> Counter[str]:
    """Counts the products of one call, by the type they compute in. The layers `weights_only` multiply in fp32."""
    types: Counter[str] = Counter()

    def see(operator: Any, tensors: list[Tensor]) -> None:
        if _PRODUCT.fullmatch(operator.__name__.partition(".")[0]):
            types["fp32" if tensors[-1].is_floating_point() else "int8"] += 1

    def see_weights_only(*_: Any) -> None:
        types.update(int8_weights=1, fp32=-1)

    with watching_operators(see):
        _watch(module, weights_only, see_weights_only, [inputs])
    return +types
