"""Sets a model up to separate whole tracks, for `track` and `validate`."""

import random
from collections.abc import Callable

from torch import Tensor

from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.spec import MOST_SHIFT_S, SeparationSpec, TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.models.model import Model
from bench_runner.models.precision import with_autocast
from bench_runner.portable.audio_file import length_of
from bench_runner.portable.outputs import main_output
from bench_runner.portable.separator import Chunking, Passes, separate
from bench_runner.status import Unsupported


def channels_of(model: Model) -> int:
    """Returns the channels of a separator's input. Raises Unsupported for any other model."""
    shape = model.inputs[0].shape
    if model.audio is None or len(model.inputs) > 1 or (len(shape), shape[0], shape[-1]) != (3, "batch", "chunk"):
        raise Unsupported("Separating a track needs a model whose only input is [batch, channels, chunk].")
    return int(shape[1])


def track_length(options: TrackSpec, path: str | None, sample_rate: int) -> int:
    """Returns the samples of the track: `length`, or the file's if that is shorter."""
    lengths = []
    if options.length:
        lengths.append(Chunk.parse(options.length).length(sample_rate))
    if path:
        lengths.append(length_of(path, sample_rate))
    return min(lengths)


def draw_leads(shifts: random.Random, options: SeparationSpec, sample_rate: int) -> list[int]:
    """Returns the silence before each shifted pass. It is seeded, so that every step and process does the same work."""
    most = int(MOST_SHIFT_S * sample_rate)
    return [most - shifts.randint(0, most) for _ in range(options.shifts)] or [0]


class TrackPasses:
    """The passes over a track: a program for each member of a bag of models, with its chunks and shifts."""

    def __init__(self, benchmark: Benchmark, model: Model, options: SeparationSpec, length: int) -> None:
        """`length` is the track's, which matters only if it is not split."""
        self._benchmark = benchmark
        self._options = options
        self._channels = channels_of(model)
        assert model.audio is not None
        shifts = random.Random(benchmark.config.seed)
        self.models: list[Passes] = []
        self.calls = 0  # of the model
        for member, shares in model.members or [(model, [1.0])]:
            leads = draw_leads(shifts, options, model.audio.sample_rate)
            run, chunking = self._prepare(member, length + max(leads))
            self.models.append(Passes(run, chunking, leads, shares))

    def separate(self, mix: Tensor) -> Tensor:
        return separate(self.models, mix)

    def _prepare(self, model: Model, longest_pass: int) -> tuple[Callable[[Tensor], Tensor], Chunking]:
        """Builds one member's program. Returns the function that runs a batch of chunks, and how to cut them."""
        assert model.audio is not None
        audio = model.audio
        options = self._options
        output_key = model.output_key
        if options.split:
            chunk = self._benchmark.settle_chunk(model)[0]
            batch_size = self._benchmark.batch_size
        else:
            chunk = longest_pass
            batch_size = 1
        input_length = audio.valid_length or (lambda length: length)
        full_length = input_length(chunk)
        returned = chunk if audio.keeps_length else self._output_length(model, full_length)
        if returned < chunk and not options.split:  # It needs that much more input, to return the whole track.
            full_length += chunk - returned + (audio.hop or 0)
        example = self._noise(model, batch_size, full_length)
        self._benchmark.facts["input_shape"] = list(example.shape)
        forward = self._benchmark.optimize(model.module, Workload.of_tensors([example])).forward

        def run(inputs: Tensor) -> Tensor:
            self.calls += 1
            return main_output(forward(self._benchmark.place(inputs)), output_key)

        needs_fixed_shapes = not self._benchmark.config.optimize.is_eager
        is_full = needs_fixed_shapes if options.full_chunks is None else options.full_chunks
        if needs_fixed_shapes and not is_full:
            raise Unsupported("This mode needs chunks of one shape, and full_chunks is false.")
        pads = is_full or audio.valid_length is None or returned < chunk
        chunking = Chunking(
            length=min(chunk, returned) if options.split else None,
            input_length=full_length if pads else input_length,
            overlap=options.overlap,
            batch_size=batch_size,
            fills_batches=is_full,
            is_centred=audio.is_centred,
            joining=audio.joining,
            normalises=audio.normalises,
        )
        return run, chunking

    def _noise(self, model: Model, batch_size: int, length: int) -> Tensor:
        return self._benchmark.place(model.task.noise((batch_size, self._channels, length), self._benchmark.generator))

    def _output_length(self, model: Model, length: int) -> int:
        """Returns the samples that the model gives back for an input of that length."""
        forward = with_autocast(model.module, self._benchmark.precision, self._benchmark.device_type)
        return main_output(forward(self._noise(model, 1, length)), model.output_key).shape[-1]
