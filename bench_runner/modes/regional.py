"""torch.compile on a model's repeated blocks only. Blocks that are alike share their compiled code."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from bench_runner.modes.compile import CompileMode
from bench_runner.status import Unsupported

_LEAST_SHARE = 0.02  # of the weights. The call of a compiled block costs more than it saves in a tiny one.


class RegionalMode(CompileMode):
    def compile(self, module: nn.Module, mode: str | None) -> Callable[..., Any]:
        if not (blocks := repeated_blocks(module)):
            raise Unsupported("The model has no repeated blocks: no two of its parts are alike. Use optimize=compile.")
        # Blocks of one class but of other sizes each count as a recompile of that class's code.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * len(blocks))
        for block in blocks:
            block.compile(mode=mode, dynamic=False)
        compiled = self.facts.get("compiled_blocks")
        self.facts["compiled_blocks"] = dict(Counter(compiled) + Counter(type(block).__name__ for block in blocks))
        return module


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with a twin under the same parent: one of their class, with weights of their shapes."""
    least = _LEAST_SHARE * _size(module)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        alike: dict[object, list[nn.Module]] = defaultdict(list)
        for child in dict.fromkeys(_callable_children(parent)):
            alike[_form(child)].append(child)
        for twins in alike.values():
            if len(twins) > 1 and any(True for _ in twins[0].children()) and sum(map(_size, twins)) > least:
                yield from twins
            else:
                yield from (block for child in twins for block in within(child))

    return list(dict.fromkeys(within(module)))


def _callable_children(parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        yield from _callable_children(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _form(block: nn.Module) -> object:
    return type(block), tuple((name, weight.shape) for name, weight in block.named_parameters())


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
