"""Gathers the facts of a script's training."""

import sys
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from bench_runner.portable import train_calls, train_loaders
from bench_runner.portable.checkpointing import blocks_of
from bench_runner.portable.compiling import repeated_blocks
from bench_runner.portable.cores import usable_cores
from bench_runner.portable.outermost import ModuleCall, tensors_in
from bench_runner.portable.train_run import computes_in
from bench_runner.portable.train_updates import takes_kernel
from bench_runner.scripts.place import nearest_place
from bench_runner.tuning.training.facts import COMPUTE_TYPES, LoaderFacts, TrainingFacts

_HALVES = {dtype: name for name, dtype in train_calls.HALVES.items()}
_COMMON_SHAPES = 3
_SHARE_OF_COMMON_SHAPES = 0.9
_MOST_EPOCHS = 8


class Survey:
    def __init__(self) -> None:
        self._facts = TrainingFacts()
        self._shapes: dict[int, Counter[object]] = defaultdict(Counter)  # by the module's id
        self._first_states: dict[str, object] = {}  # of each loader's data set

    def note_module(self, call: ModuleCall) -> None:
        """Notes the first call of a trained module."""
        facts = self._facts
        module = call.module
        weight = next(weight for weight in module.parameters() if weight.requires_grad)
        device_type = weight.device.type
        if not facts.modules:
            facts.device_type = device_type
            facts.halves = [half for half in train_calls.HALVES if computes_in(half, device_type)]
            facts.has_tf32 = device_type == "cuda" and "bf16" in facts.halves
            sizes = [len(x) for x in tensors_in((call.args, call.kwargs)) if x.dim()]
            facts.batch_size = next(iter(sizes), 1)
        name = train_calls.name_of(module)
        if name not in facts.modules:
            facts.modules.append(name)
        convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
        facts.has_convolutions |= bool(convolutions)
        facts.has_channels_last |= any(not layer.weight.is_contiguous() for layer in convolutions)
        facts.has_batch_norm |= any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules())
        facts.has_blocks_to_compile |= bool(repeated_blocks(module))
        facts.has_blocks_to_checkpoint |= bool(blocks_of(module))
        self._note_precision(weight, bool(convolutions))

    def _note_precision(self, weight: torch.Tensor, has_convolutions: bool) -> None:
        facts = self._facts
        device_type = weight.device.type
        types = [facts.compute_type, _HALVES.get(weight.dtype, "fp32")]
        is_autocast = torch.is_autocast_enabled(device_type)
        if is_autocast:
            types.append(_HALVES.get(torch.get_autocast_dtype(device_type), "fp32"))
        if facts.has_tf32 and has_convolutions:  # cuDNN's default
            types.append("tf32")
        if facts.has_tf32 and _multiplies_in_tf32():
            facts.has_tf32 = False
            types.append("tf32")
        facts.compute_type = max(types, key=COMPUTE_TYPES.index)
        facts.may_autocast &= weight.dtype == torch.float32 and not is_autocast

    def note_call(self, call: ModuleCall) -> None:
        self._shapes[id(call.module)][train_calls.shapes_of(call)] += 1

    def note_optimizer(self, optimizer: Optimizer) -> None:
        for kernel in ("fused", "foreach"):
            is_possible = any(takes_kernel(group, kernel) for group in optimizer.param_groups)
            if is_possible and kernel not in self._facts.optimizer_kernels:
                self._facts.optimizer_kernels.append(kernel)

    def note_epoch(self, name: str, loader: DataLoader[Any], step: int) -> None:
        if name not in self._facts.loaders:
            self._first_states[name] = train_loaders.state_of(loader.dataset)
            self._facts.loaders[name] = LoaderFacts(
                workers=loader.num_workers,
                prefetch_factor=loader.prefetch_factor,
                is_persistent=loader.persistent_workers,
                is_pinned=loader.pin_memory,
                place=str(nearest_place()),
            )
        epoch_steps = self._facts.loaders[name].epoch_steps
        if len(epoch_steps) < _MOST_EPOCHS:
            epoch_steps.append(step)

    def note_wait(self, name: str, wait_s: float) -> None:
        self._facts.loaders[name].wait_s += wait_s

    def note_first_batch(self, name: str, data_set: object) -> None:
        if name in self._first_states:
            has_changed = train_loaders.state_of(data_set) != self._first_states.pop(name)
            self._facts.loaders[name].has_changing_data_set = has_changed

    def facts(self) -> TrainingFacts:
        facts = self._facts
        facts.cores = usable_cores()
        facts.threads = torch.get_num_threads()
        facts.has_cudnn_benchmark = torch.backends.cudnn.benchmark
        facts.has_compiled_code = compilations() > 0
        for shapes in self._shapes.values():
            common = sum(count for _, count in shapes.most_common(_COMMON_SHAPES))
            facts.has_many_shapes |= common < _SHARE_OF_COMMON_SHAPES * sum(shapes.values())
        return facts


def compilations() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("frames", {}).get("total", 0))


def _multiplies_in_tf32() -> bool:
    matmul: Any = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)  # before torch 2.9
