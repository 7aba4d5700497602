"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def checkpoint_blocks(model: nn.Module, share: float) -> list[nn.Module]:
    """Checkpoints that share of each class of blocks, in place, and returns those blocks.

    It takes the first ones of each class, which tend to hold the largest activations.
    """
    by_class = defaultdict(list)
    for block in blocks_of(model):
        by_class[type(block)].append(block)
    chosen = []
    for blocks in by_class.values():
        chosen += blocks[: math.ceil(share * len(blocks) - 1e-9)]
    for block in chosen:
        if "forward" not in vars(block):
            block.forward = MethodType(forward, block)
    return [block for block in chosen if getattr(block.forward, "__func__", None) is forward]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The blocks that can be checkpointed: the outermost modules that have children, and whose class recurs.

    In a container of identical blocks, each block is checkpointed, not the container.
    """
    class_counts = Counter(type(module) for module in model.modules() if _has_parts(module))

    def recurs(module: nn.Module) -> bool:
        return _has_parts(module) and class_counts[type(module)] > 1

    def is_container(module: nn.Module) -> bool:
        for candidate in (module, *module.children()):
            if not isinstance(candidate, _LISTS):
                continue
            members = list(filter(recurs, candidate.children()))
            has_repeats = len({type(member) for member in members}) < len(members)
            if has_repeats and 2 * sum(map(_size, members)) > _size(module):
                return True
        return False

    def blocks_within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if recurs(child) and not is_container(child):
                yield child
            else:
                yield from blocks_within(child)

    return list(dict.fromkeys(blocks_within(model)))


def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A block's checkpointed forward pass. Methods are pickled by name, so a pickled block gets its original back."""

    def run(*inputs: Any) -> Any:
        return type(block).forward(block, *inputs, **kwargs)

    if not torch.is_grad_enabled():
        return run(*args)
    if torch.compiler.is_compiling():  # The compiler updates a buffer once by itself.
        return checkpoint(run, *args, use_reentrant=False)
    return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_kept(block)))


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """Keeps the recomputation from moving the norms' running statistics a second time."""
    saved = [(layer._buffers, dict(layer._buffers)) for layer in block.modules() if isinstance(layer, _NormBase)]
    for buffers, before in saved:
        buffers.update({name: buffer.clone() for name, buffer in before.items() if buffer is not None})
    try:
        yield
    finally:
        for buffers, before in saved:
            buffers.update(before)


def _has_parts(module: nn.Module) -> bool:
    return any(True for _ in module.children()) and not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
