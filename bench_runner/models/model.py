"""A built model, with what a benchmark must know to feed it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bench_runner.config.chunk import Chunk
from bench_runner.core.columns import Figures
from bench_runner.models.dropout import Dropout as Dropout
from bench_runner.models.dropout import disable_dropout as disable_dropout
from bench_runner.models.examples.draws import InputSampler
from bench_runner.models.examples.source import ExampleSource
from bench_runner.models.input_spec import TensorSpec
from bench_runner.models.preprocessing import Preprocessing
from bench_runner.models.state import stored_bytes
from bench_runner.models.tasks import ModelTask
from bench_runner.portable.arguments import Called


@dataclass(frozen=True)
class Audio:
    sample_rate: int
    stems: int | None = None
    hop: int | None = None  # of its STFT, which the lengths that it takes tend to be multiples of
    # For a model that takes any length and returns the same: how much context it wants around that many samples.
    valid_length: Callable[[int], int] | None = None
    keeps_length: bool = False
    is_centred: bool = True  # A shorter output lies in the middle of the input, not at its start.
    sources: Sequence[str] | None = None  # the names of what it returns, if it says
    joining: Literal["triangles", "fades", "mean"] = "triangles"  # how its own tool joins a track's chunks
    normalises: bool = False  # whether that normalises the whole track
    overlap: float | None = None  # that it takes, if its config says


@dataclass(frozen=True)
class Model:
    module: nn.Module
    task: ModelTask
    inputs: Sequence[TensorSpec]
    own_chunk: Chunk | None = None
    training_chunk: Chunk | None = None  # if it differs from own_chunk
    audio: Audio | None = None
    labels: TensorSpec | None = None
    output_key: str | int | None = None
    # Applied once the weights are loaded, since it changes their names.
    adapter: Callable[[nn.Module], nn.Module] | None = None
    # For a bag of models: each member, with its share in each source.
    members: Sequence[tuple["Model", Sequence[float]]] = ()
    facts: Figures = field(default_factory=dict)
    method: str | None = None  # to call in place of `forward`
    step: str | None = None  # the user's training step: a target, or a method
    example: ExampleSource | None = None  # If it has one, `inputs` and `draws` follow from that.
    caller: type[Called] = Called  # which passes the example on
    draws: InputSampler | None = None
    preprocessing: Callable[[], Preprocessing | None] = lambda: None  # its own, for pictures. It may be slow to find.
    class_names: Callable[[], Sequence[Sequence[str]]] = tuple  # for each of its classes, the names that it goes by

    @property
    def bare_module(self) -> nn.Module:
        inner: nn.Module = getattr(self.module, "inner", self.module) if self.adapter else self.module
        return inner

    def chunk_or_own(self, chunk: Chunk | None, training: bool) -> Chunk | None:
        if self.example:
            return (chunk or self.own_chunk) if self.example.takes_chunk else None
        if not any("chunk" in spec.shape for spec in self.inputs):
            return None
        chunk = chunk or (self.training_chunk if training else None) or self.own_chunk
        if chunk is None:
            raise ValueError("This model has no chunk size of its own. Give chunk_size.")
        return chunk

    def without_module(self) -> "Model":
        """With nothing that keeps the weights alive."""
        audio = self.audio and replace(self.audio, valid_length=None)
        return replace(self, module=nn.Identity(), members=(), audio=audio)

    def sides(self, chunk: Chunk | None) -> tuple[int, ...]:
        if chunk is None:
            return ()
        return chunk.sides or (chunk.length(self.audio.sample_rate if self.audio else None),)

    def make_tensor(
        self, spec: TensorSpec, batch_size: int, sides: tuple[int, ...], generator: torch.Generator
    ) -> Tensor:
        """Made on the CPU, so that a seed gives the same values for every device."""
        remaining = cycle(sides)
        shape = [
            batch_size if size == "batch" else next(remaining) if size == "chunk" else int(size) for size in spec.shape
        ]
        dtype = torch.float32 if spec.dtype == "float" else getattr(torch, spec.dtype)
        if spec.fill is not None:
            if spec.fill == "chunk" and not sides:
                raise ValueError("fill: chunk needs an input that has a chunk axis.")
            value: Any = batch_size if spec.fill == "batch" else sides[-1] if spec.fill == "chunk" else spec.fill
            return torch.full(shape, value, dtype=dtype)
        if spec.dtype == "float":
            return self.task.noise(shape, generator)
        if spec.dtype == "bool":
            return torch.ones(shape, dtype=dtype)
        assert spec.high is not None
        return torch.randint(spec.low or 0, spec.high, shape, generator=generator, dtype=dtype)


def materialise_lazy_layers(module: nn.Module, inputs: Sequence[Tensor]) -> None:
    """A lazy layer has no weights until it has seen an input. One that sees none gets empty ones."""
    if not any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        return
    with torch.no_grad():
        module(*(x.float().clone() if x.is_floating_point() else x.clone() for x in inputs))
    for tensor in (*module.parameters(), *module.buffers()):
        if nn.parameter.is_lazy(tensor):
            tensor.materialize((0,))
            tensor.requires_grad_(False)


def describe_weights(module: nn.Module) -> Figures:
    parameters = list(module.parameters())
    tensors = [*parameters, *module.buffers()]
    return {
        "parameters": sum(p.numel() for p in parameters),
        "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "model_bytes": sum(map(stored_bytes, tensors)),
        "dtype": ",".join(sorted({str(p.dtype).removeprefix("torch.") for p in parameters})) or None,
    }
