"""A built model, with what a benchmark must know to feed it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Literal

import torch
from torch import Tensor, nn

from bench_runner.config.chunk import Chunk
from bench_runner.core.columns import Figures
from bench_runner.models.examples.sampler import InputSampler
from bench_runner.models.examples.source import ExampleSource, Use
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.input_spec import TensorSpec
from bench_runner.models.state import stored_bytes
from bench_runner.models.tasks import ModelTask
from bench_runner.portable.arguments import Called


@dataclass(frozen=True)
class Audio:
    """What is known of an audio model's signal, and of how its own tool separates a whole track."""

    sample_rate: int
    stems: int | None = None
    hop: int | None = None  # of its STFT, which the lengths that it takes tend to be multiples of
    # For a model that takes any length and returns the same: how much context it wants around that many samples.
    valid_length: Callable[[int], int] | None = None
    keeps_length: bool = False
    is_centred: bool = True  # A shorter output lies in the middle of the input, not at its start.
    sources: Sequence[str] | None = None  # the names of the stems that it returns, if it has them
    joining: Literal["triangles", "fades", "mean"] = "triangles"  # how its tool joins a track's chunks
    normalises: bool = False  # whether its tool normalises the whole track
    overlap: float | None = None  # of the chunks in its tool, if its config says


@dataclass(frozen=True)
class Model:
    """A module with its task and inputs, as a model source returns it."""

    module: nn.Module
    task: ModelTask
    inputs: Sequence[TensorSpec]
    default_chunk: Chunk | None = None  # the chunk size to use where none is given
    training_chunk: Chunk | None = None  # the same for training, if it differs
    audio: Audio | None = None
    labels: TensorSpec | None = None
    output_key: str | int | None = None
    # Wraps the module. It is applied once the weights are loaded, since it changes their names.
    adapter: Callable[[nn.Module], nn.Module] | None = None
    # For a bag of models: each member, with its share in each source.
    members: Sequence[tuple["Model", Sequence[float]]] = ()
    facts: Figures = field(default_factory=dict)
    method: str | None = None  # to call in place of `forward`
    step: str | None = None  # the user's training step: a target, or a method
    example: ExampleSource | None = None  # With an example, `with_example` fills in `inputs` and the sampler.
    caller: type[Called] = Called  # the wrapper that turns flat tensors into the example's arguments
    inference_caller: Callable[..., Called] | None = None  # takes its place in inference, to add an embedder's pooling
    sampler: InputSampler | None = None
    preprocessing: Callable[[], Preprocessing | None] = lambda: None  # of its images. It may be slow to find.
    class_names: Callable[[], Sequence[Sequence[str]]] = tuple  # for each of its classes, the names that it goes by

    @property
    def bare_module(self) -> nn.Module:
        """The module without its adapter."""
        if not self.adapter:
            return self.module
        return getattr(self.module, "inner", self.module)

    def caller_for(self, use: Use) -> Callable[..., Called]:
        if use == "inference" and self.inference_caller:
            return self.inference_caller
        return self.caller

    def chunk_or_default(self, chunk: Chunk | None, training: bool) -> Chunk | None:
        """The chunk size to run at: the given one, or else the model's default. None if its input has no chunk."""
        if self.example:
            if not self.example.takes_chunk:
                return None
            return chunk or self.default_chunk
        if not any("chunk" in spec.shape for spec in self.inputs):
            return None
        if training:
            chunk = chunk or self.training_chunk
        chunk = chunk or self.default_chunk
        if chunk is None:
            raise ValueError("This model has no chunk size of its own. Give chunk_size.")
        return chunk

    def without_module(self) -> "Model":
        """A copy with nothing that keeps the weights alive."""
        audio = self.audio and replace(self.audio, valid_length=None)
        return replace(self, module=nn.Identity(), members=(), audio=audio)

    def sides(self, chunk: Chunk | None) -> tuple[int, ...]:
        """The sizes of a chunk's dimensions, with seconds turned into samples."""
        if chunk is None:
            return ()
        sample_rate = self.audio.sample_rate if self.audio else None
        return chunk.sides or (chunk.length(sample_rate),)

    def make_tensor(
        self, spec: TensorSpec, batch_size: int, sides: tuple[int, ...], generator: torch.Generator
    ) -> Tensor:
        """A synthetic tensor for a spec. It is made on the CPU, so that a seed gives the same values on any device."""
        shape = _concrete_shape(spec, batch_size, sides)
        dtype = torch.float32 if spec.dtype == "float" else getattr(torch, spec.dtype)
        if spec.fill is not None:
            return torch.full(shape, _fill_value(spec.fill, batch_size, sides), dtype=dtype)
        if spec.dtype == "float":
            return self.task.noise(shape, generator)
        if spec.dtype == "bool":
            return torch.ones(shape, dtype=dtype)
        assert spec.high is not None
        return torch.randint(spec.low or 0, spec.high, shape, generator=generator, dtype=dtype)


def _concrete_shape(spec: TensorSpec, batch_size: int, sides: tuple[int, ...]) -> list[int]:
    """A spec's shape, with numbers in place of the words `batch` and `chunk`."""
    chunk_sizes = cycle(sides)
    shape = []
    for size in spec.shape:
        if size == "batch":
            shape.append(batch_size)
        elif size == "chunk":
            shape.append(next(chunk_sizes))
        else:
            shape.append(int(size))
    return shape


def _fill_value(fill: int | float | str, batch_size: int, sides: tuple[int, ...]) -> int | float:
    if not isinstance(fill, str):
        return fill
    if fill == "batch":
        return batch_size
    if not sides:
        raise ValueError("fill: chunk needs an input that has a chunk axis.")
    return sides[-1]


def fp32_copies(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the inputs, with floats in fp32, for a call of a module whose weights are not cast yet."""
    return [x.float().clone() if x.is_floating_point() else x.clone() for x in inputs]


def materialise_lazy_layers(module: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Gives lazy layers their weights, by calling the module. A layer that the call does not reach gets empty ones."""
    if not any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        return
    with torch.no_grad():
        module(*fp32_copies(inputs))
    for tensor in (*module.parameters(), *module.buffers()):
        if nn.parameter.is_lazy(tensor):
            tensor.materialize((0,))
            tensor.requires_grad_(False)


def describe_weights(module: nn.Module) -> Figures:
    """The columns that give the number, size and types of a module's weights."""
    parameters = list(module.parameters())
    tensors = [*parameters, *module.buffers()]
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in parameters}
    count = sum(parameter.numel() for parameter in parameters)
    return {
        "parameters": count,
        "convolution_share": sum(parameter.numel() for parameter in parameters if parameter.dim() > 2) / max(1, count),
        "trainable_parameters": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        "model_bytes": sum(map(stored_bytes, tensors)),
        "dtype": ",".join(sorted(dtypes)) or None,
    }
