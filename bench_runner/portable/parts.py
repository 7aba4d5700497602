"""A model that was cut into parts for a runtime, and the glue between them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable import storage, weights_file
from bench_runner.portable.glue import Glue, RunPart
from bench_runner.portable.numpy_model import RunArrays
from bench_runner.portable.output_form import OutputForm
from bench_runner.portable.whole_call import WholeCall

# The shape and type of each input or output, by its name. A dynamic axis is an expression of the range's sizes.
Ports = dict[str, tuple[tuple[int | str, ...], torch.dtype]]
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class OnnxPart:
    """One graph that a runtime runs, as a file."""

    file: Path
    inputs: Ports
    outputs: Ports
    nodes: dict[str, list[str]]  # by the model's layer. Those with no weights count to the layer before them.

    def nodes_of(self, layers: Collection[str]) -> list[str]:
        return [node for layer in layers for node in self.nodes.get(layer, ())]


class OnArrays:
    """A part in a runtime that takes NumPy arrays. A call runs it on the tensors' own memory."""

    def __init__(self, part: OnnxPart, runner: Callable[..., RunArrays], **options: Any) -> None:
        if any(dtype == torch.bfloat16 for _, dtype in (*part.inputs.values(), *part.outputs.values())):
            raise TypeError("NumPy has no bf16, so such a tensor cannot pass between torch and this runtime.")
        self.run = runner(part.file, threads=torch.get_num_threads(), **options)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return [torch.from_numpy(x) for x in self.run(*[x.numpy(force=True) for x in inputs])]


@dataclass(frozen=True)
class OnnxModel:
    """The parts of a model, and the code in torch that calls them."""

    glue: Glue
    parts: list[OnnxPart]
    whole: WholeCall | None = None  # if the model is wholly one part

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for part in self.parts for layer in part.nodes))

    def in_folder(self, folder: Path) -> "OnnxModel":
        return self.with_files([folder / part.file.name for part in self.parts])

    def with_files(self, files: Sequence[Path]) -> "OnnxModel":
        return replace(self, parts=[replace(part, file=file) for part, file in zip(self.parts, files, strict=True)])

    def joined(self, runs: Sequence[RunPart], form: OutputForm, wrap: Wrapper = lambda run: run) -> Callable[..., Any]:
        """Returns the model's forward pass, given its loaded parts. `wrap` goes around what the runtime does."""
        if self.whole and isinstance(runs[0], OnArrays):
            return _without_glue(self.whole, wrap(runs[0].run), form)
        forward = self.glue.around([contiguous(wrap(run)) for run in runs])
        return lambda *inputs: form.rebuild(forward(*inputs))


def _without_glue(whole: WholeCall, run: RunArrays, form: OutputForm) -> Callable[..., Any]:
    """Returns the forward pass of a model that is one part. The glue's operators would cost more than this does."""

    def forward(*inputs: Tensor) -> Any:
        outputs = run(*[inputs[place].contiguous().numpy(force=True) for place in whole.inputs])
        return form.rebuild([torch.from_numpy(x) for x in whole.values_in(outputs)])

    return forward


def contiguous(run: RunPart) -> RunPart:
    """Returns `run`, for inputs of any layout."""
    return lambda *inputs: run(*[x.contiguous() for x in inputs])


def load(folder: Path, start: Callable[..., RunPart], **options: Any) -> Callable[..., Any]:
    """Returns the forward pass of an export. `start` builds one part in the runtime."""
    model, form = storage.read(folder / "glue.pt")
    model = model.with_files([weights_file.graph(folder / part.file.name) for part in model.parts])
    forward: Callable[..., Any] = model.joined([start(part, **options) for part in model.parts], form)
    return forward
