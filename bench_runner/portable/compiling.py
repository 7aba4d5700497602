"""What a model needs around torch.compile: CUDA graphs' steps, and compiling repeated blocks."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch import nn

from bench_runner.portable.precision import Forward

_LEAST_SHARE = 0.02  # of the weights. The call of a compiled block costs more than it saves in a tiny one.


def begin_step() -> None:
    """Tells CUDA graphs that their earlier outputs may be written over. A step may call several, or one twice."""
    if "torch._inductor.cudagraph_trees" in sys.modules:  # If not, there is none, and importing it takes a second.
        torch.compiler.cudagraph_mark_step_begin()


def in_cuda_graphs(forward: Forward) -> Forward:
    """Wraps a `forward` that is a whole step, so that each call begins a step of its CUDA graphs."""

    def graphed_forward(*inputs: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return forward(*inputs, **kwargs)

    return graphed_forward


def compile_blocks(module: nn.Module, mode: str | None) -> list[nn.Module]:
    """Compiles its repeated blocks in place, and returns them."""
    blocks = repeated_blocks(module)
    for block in blocks:
        block.compile(mode=mode, dynamic=False)
    return blocks


def with_compiled_blocks(module: nn.Module, mode: str | None) -> Forward:
    """The module's forward pass, with its repeated blocks compiled for any size. The module itself stays eager."""
    compiled = {block: torch.compile(block._call_impl, mode=mode, dynamic=True) for block in repeated_blocks(module)}

    def forward(*inputs: Any) -> Any:
        for block, call in compiled.items():
            block._compiled_call_impl = call  # as `Module.compile` does
        try:
            return module(*inputs)
        finally:
            for block in compiled:
                block._compiled_call_impl = None

    return forward


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with a twin under the same parent: one of their class, with weights of their shapes."""
    least = _LEAST_SHARE * _size(module)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        alike: dict[object, list[nn.Module]] = defaultdict(list)
        for child in dict.fromkeys(_callable_children(parent)):
            alike[_form(child)].append(child)
        for twins in alike.values():
            has_children = any(True for _ in twins[0].children())
            if len(twins) > 1 and has_children and sum(map(_size, twins)) > least:
                yield from twins
            else:
                yield from (block for child in twins for block in within(child))

    return list(dict.fromkeys(within(module)))


def _callable_children(parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        else:
            yield child


def _form(block: nn.Module) -> object:
    return type(block), tuple((name, weight.shape) for name, weight in block.named_parameters())


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
