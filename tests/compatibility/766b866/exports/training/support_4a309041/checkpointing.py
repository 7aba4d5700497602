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
    """Changes that share of each class of blocks in place, and returns them. The first ones tend to hold the most."""
    by_class = defaultdict(list)
    for block in blocks_of(model):
        by_class[type(block)].append(block)
    chosen = [block for alike in by_class.values() for block in alike[: math.ceil(share * len(alike) - 1e-9)]]
    for block in chosen:
        if "forward" not in vars(block):
            block.forward = MethodType(forward, block)
    return [block for block in chosen if getattr(block.forward, "__func__", None) is forward]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with parts of their own whose class recurs, less those that only hold a row of such."""
    classes = Counter(type(module) for module in model.modules() if _has_parts(module))

    def recurs(module: nn.Module) -> bool:
        return _has_parts(module) and classes[type(module)] > 1

    def holds_a_row(module: nn.Module) -> bool:
        for row in (one for one in (module, *module.children()) if isinstance(one, _LISTS)):
            members = list(filter(recurs, row.children()))
            if len({type(one) for one in members}) < len(members) and 2 * sum(map(_size, members)) > _size(module):
                return True
        return False

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            yield from [child] if recurs(child) and not holds_a_row(child) else within(child)

    return list(dict.fromkeys(within(model)))


def forward(block: nn.Module, /, *given: Any, **named: Any) -> Any:
    """It has this name so that a pickled model gets its own back."""

    def run(*own: Any) -> Any:
        return type(block).forward(block, *own, **named)

    if not torch.is_grad_enabled():
        return run(*given)
    if torch.compiler.is_compiling():  # The compiler updates a buffer once by itself.
        return checkpoint(run, *given, use_reentrant=False)
    return checkpoint(run, *given, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_kept(block)))


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """Or the second run would move a norm's running statistics again."""
    kept = [(layer._buffers, dict(layer._buffers)) for layer in block.modules() if isinstance(layer, _NormBase)]
    for buffers, before in kept:
        buffers.update({name: buffer.clone() for name, buffer in before.items() if buffer is not None})
    try:
        yield
    finally:
        for buffers, before in kept:
            buffers.update(before)


def _has_parts(module: nn.Module) -> bool:
    return any(True for _ in module.children()) and not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
