"""Runs `generate` with a compiled forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bench_runner.portable.generation import InTorch, stand_in


class CompiledEngine(InTorch):
    def __init__(self, module: Any, autocast: torch.dtype | None, mode: str | None) -> None:
        super().__init__(module, autocast)
        self._forward = torch.compile(module.forward, mode=mode)

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        with super().running(model) as running:
            compiled = stand_in(running)
            compiled.forward = self._forward
            yield compiled
