"""A model that was cut into parts for a runtime, and the glue between them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable import storage
from bench_runner.portable.glue import Glue, RunPart
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.wiring import Wiring

# The shape and type of each input or output, by its name. A dynamic axis is an expression of the range's sizes.
Ports = dict[str, tuple[tuple[int | str, ...], torch.dtype]]


@dataclass(frozen=True)
class OnnxPart:
    """One graph that a runtime runs, as a file."""

    file: Path
    inputs: Ports
    outputs: Ports
    nodes: dict[str, list[str]]  # by the model's layer. Those with no weights count to the layer before them.

    def nodes_of(self, layers: Collection[str]) -> list[str]:
        return [node for layer in layers for node in self.nodes.get(layer, ())]

    def new_outputs(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.outputs.values()]


@dataclass(frozen=True)
class OnnxModel:
    """The parts of a model, and the code in torch that calls them."""

    glue: Glue
    parts: list[OnnxPart]
    wiring: Wiring | None = None  # if the model is wholly one part

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for part in self.parts for layer in part.nodes))

    def in_folder(self, folder: Path) -> "OnnxModel":
        return replace(self, parts=[replace(part, file=folder / part.file.name) for part in self.parts])

    def joined(self, runs: Sequence[RunPart], form: OutputForm) -> Callable[..., Any]:
        """Returns the model's forward pass, given its loaded parts."""
        forward = self.glue.around(list(map(contiguous, runs)))
        return lambda *inputs: form.rebuild(forward(*inputs))


def contiguous(run: RunPart) -> RunPart:
    """Returns `run`, for inputs of any layout."""
    return lambda *inputs: run(*[x.contiguous() for x in inputs])


def load(folder: Path, start: Callable[..., RunPart], **options: Any) -> Callable[..., Any]:
    """Returns the forward pass of an export. `start` builds one part in the runtime."""
    model, form = storage.read(folder / "glue.pt")
    runs = [start(part, **options) for part in model.in_folder(folder).parts]
    forward: Callable[..., Any] = model.joined(runs, form)
    return forward
