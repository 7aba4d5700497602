"""Applies a training step's own settings to a benchmark, and refuses those that could not take effect."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bench_runner.backends.compile.mode import CompileMode
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.models.model import Model
from bench_runner.portable.checkpointing import checkpoint_blocks
from bench_runner.portable.outputs import named_values
from bench_runner.status import OTHER_STATISTICS, Unsupported
from bench_runner.verify.checks.recorded_outputs import on_host

MicroBatch = tuple[int, dict[str, Tensor]]  # its number of items, and the outputs that they gave


def apply_step_settings(benchmark: Benchmark, model: Model, options: TrainSpec) -> None:
    """Applies checkpointing, and checks that accumulation and the fused optimizer can take effect."""
    norms = sum(isinstance(layer, _BatchNorm) and layer.training for layer in model.module.modules())
    benchmark.facts["batch_norm_layers"] = norms
    if options.accumulate:
        _check_accumulation(benchmark, options.accumulate)
        if norms:
            benchmark.warn(OTHER_STATISTICS)
    if options.fused and options.optimizer == "none":
        raise Unsupported("With optimizer=none there is no update to fuse.")
    if options.checkpointing:
        benchmark.facts["checkpointed_blocks"] = _checkpoint(benchmark, model.module, options.checkpointing)


def require_items_in_front(benchmark: Benchmark, model: Model, options: TrainSpec) -> None:
    """Raises if accumulation cannot cut the model's inputs."""
    has_items_in_front = model.inputs[0].shape[:1] == ["batch"]
    has_items_elsewhere = any("batch" in spec.shape[1:] for spec in model.inputs)
    if options.accumulate and (has_items_elsewhere or not has_items_in_front):
        raise cannot_cut(benchmark, options)


def cannot_cut(benchmark: Benchmark, options: TrainSpec) -> Unsupported:
    key = f"suite.{benchmark.name}.accumulate={options.accumulate}"
    return Unsupported(f"{key} cuts the inputs along their first axis, which is not this model's batch.")


def _check_accumulation(benchmark: Benchmark, count: int) -> None:
    items = benchmark.batch_size
    key = f"suite.{benchmark.name}.accumulate={count}"
    if count > items:
        raise Unsupported(f"{key} needs a batch of at least {count}, and it is {items}.")
    if items % count and not benchmark.config.optimize.is_eager:
        raise Unsupported(f"This mode needs pieces of one size, and {key} does not divide a batch of {items}.")
    if benchmark.config.optimize.compile_mode and benchmark.device.is_asynchronous:
        raise Unsupported(f"A CUDA graph overwrites the gradients that {key} adds up. Use optimize=compile.")


def _checkpoint(benchmark: Benchmark, module: nn.Module, share: float) -> dict[str, int]:
    """Checkpoints that share of the repeated blocks, and returns how many there are of each class."""
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    if is_scripted or not (benchmark.config.optimize.is_eager or isinstance(benchmark.mode, CompileMode)):
        raise Unsupported("A trace keeps all activations, so checkpointing needs an eager or a compiled model.")
    blocks = checkpoint_blocks(module, share)
    if not blocks:
        raise Unsupported("The model has no repeated blocks to checkpoint: no class of module with parts recurs.")
    return dict(Counter(type(block).__name__ for block in blocks))


def micro_batch_of(inputs: Sequence[Tensor], output: Any) -> MicroBatch:
    items = len(inputs[0]) if inputs and inputs[0].dim() else 1
    return items, {name: on_host(x) for name, x in named_values(output)}


def joined(micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
    """Returns the outputs that the whole batch would have given."""
    items, first = micro_batches[0]
    if len(micro_batches) == 1:
        return first
    total = sum(count for count, _ in micro_batches)

    def whole(name: str) -> Tensor:
        if first[name].dim() and len(first[name]) % items == 0:
            return torch.cat([values[name] for _, values in micro_batches])
        if first[name].is_floating_point():  # such as a loss that the model returns
            return torch.stack([count / total * values[name] for count, values in micro_batches]).sum(0)
        return first[name]

    return {name: whole(name) for name in first}
