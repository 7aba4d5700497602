"""A built model, with what a benchmark must know to feed it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.experiment.chunk import Chunk
from bench_runner.models.tasks import Task


@dataclass(frozen=True)
class Model:
    module: nn.Module
    task: Task
    shape: Sequence[int | str]  # of the input; `batch` and `chunk` stand for the swept sizes
    own_chunk: Chunk | None = None
    sample_rate: int | None = None

    def chunk_sides(self, chunk: Chunk | None) -> tuple[int, ...]:
        """The size of each `chunk` axis."""
        axes = list(self.shape).count("chunk")
        if not axes:
            return ()
        chunk = chunk or self.own_chunk
        if chunk is None:
            raise ValueError("This model has no chunk size of its own. Give chunk_size.")
        return chunk.sides if len(chunk.sides) == 2 else (chunk.length(self.sample_rate),) * axes

    def make_inputs(self, batch_size: int, sides: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, ...]:
        """Made on the CPU, so that a seed gives the same values for every device."""
        remaining = iter(sides)
        shape = [
            batch_size if size == "batch" else next(remaining) if size == "chunk" else int(size) for size in self.shape
        ]
        return (self.task.noise(shape, generator),)


def describe_weights(module: nn.Module) -> dict[str, Any]:
    parameters = list(module.parameters())
    tensors = [*parameters, *module.buffers()]
    return {
        "parameters": sum(p.numel() for p in parameters),
        "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "model_bytes": sum(t.numel() * t.element_size() for t in tensors),
        "dtype": ",".join(sorted({str(p.dtype).removeprefix("torch.") for p in parameters})) or None,
    }
