"""The `track` benchmark."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.data.audio_file import read_audio
from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.config import Config
from bench_runner.measure.device import Device
from bench_runner.models.model import Model
from bench_runner.models.outputs import main_output
from bench_runner.models.precision import with_autocast
from bench_runner.models.separator import Chunking, add_pass
from bench_runner.models.tasks import AUDIO_LEVEL
from bench_runner.status import Unsupported
from bench_runner.suite.benchmark import Benchmark

_MOST_SHIFT_S = 0.5


@dataclass(frozen=True)
class _Pass:
    run: Callable[[Tensor], Tensor]
    lead: int
    chunking: Chunking
    shares: Sequence[float]


class Track(Benchmark):
    """Timed: separating one track that is in host memory into stems that are in host memory.

    That is cutting the chunks, copying them to the device, the model, copying back, and the cross-fade,
    for every shift. Reading the file is not timed.
    """

    name = "track"

    def __init__(self, config: Config, device: Device, is_verifying: bool = False) -> None:
        super().__init__(config, device, is_verifying)
        assert config.suite.track is not None
        self.options = config.suite.track
        model = self.load_model()
        shape = model.inputs[0].shape
        if model.audio is None or len(model.inputs) > 1 or (len(shape), shape[0], shape[-1]) != (3, "batch", "chunk"):
            raise Unsupported("track needs a model whose only input is [batch, channels, chunk].")
        self.mix = self._load_mix(model.audio.sample_rate, int(shape[1]))
        self.facts.update(items=1, work=1, audio_s=self.mix.shape[-1] / model.audio.sample_rate)
        self.facts["track_s"] = self.facts["audio_s"]
        self.convert(model.module)
        # The same shifts in every step and process, so that all do the same work.
        shifts, most_shift = random.Random(config.seed), int(_MOST_SHIFT_S * model.audio.sample_rate)
        self.passes = []
        for member, shares in model.members or [(model, [1.0])]:
            leads = [most_shift - shifts.randint(0, most_shift) for _ in range(self.options.shifts)] or [0]
            run, chunking = self._prepare(member, self.mix.shape[-1] + max(leads))
            self.passes += [_Pass(run, lead, chunking, [share / len(leads) for share in shares]) for lead in leads]
        self.output: Tensor | None = None

    def _load_mix(self, sample_rate: int, channels: int) -> Tensor:
        length = Chunk.parse(self.options.length).length(sample_rate) if self.options.length else None
        if path := (self.is_verifying and self.config.verify.input) or self.options.file:
            return read_audio(path, sample_rate, channels, length)
        assert length is not None
        noise = numpy.random.default_rng(self.config.seed).standard_normal((channels, length), numpy.float32)
        return torch.from_numpy(noise).mul_(AUDIO_LEVEL)

    def _prepare(self, model: Model, longest_pass: int) -> tuple[Callable[[Tensor], Tensor], Chunking]:
        assert model.audio is not None
        audio, options, output_key = model.audio, self.options, model.output_key
        chunk = self.settle_chunk(model)[0] if options.split else longest_pass
        context = audio.valid_length or (lambda length: length)
        batch_size = self.batch_size if options.split else 1
        full_length = context(chunk)
        returned = chunk if audio.keeps_length else self._output_length(model, full_length)
        if returned < chunk and not options.split:  # It needs that much more input, to return the whole track.
            full_length += chunk - returned + (audio.hop or 0)
        example = self.place(model.task.noise((batch_size, len(self.mix), full_length), self.generator))
        self.facts["input_shape"] = list(example.shape)
        forward = self.optimize(model.module, (example,))

        def run(inputs: Tensor) -> Tensor:
            return main_output(forward(self.place(inputs)), output_key)

        needs_fixed_shapes = self.config.optimize.mode != "eager"
        is_full = needs_fixed_shapes if options.full_chunks is None else options.full_chunks
        if needs_fixed_shapes and not is_full:
            raise Unsupported("This mode needs chunks of one shape, and suite.track.full_chunks is false.")
        pads = is_full or audio.valid_length is None or returned < chunk
        chunking = Chunking(
            min(chunk, returned) if options.split else None,
            (lambda _: full_length) if pads else context,
            options.overlap,
            batch_size,
            fills_batches=is_full,
            is_centred=audio.is_centred,
        )
        return run, chunking

    def _output_length(self, model: Model, length: int) -> int:
        example = self.place(model.task.noise((1, len(self.mix), length), self.generator))
        forward = with_autocast(model.module, self.config.precision, self.device.torch_device.type)
        return main_output(forward(example), model.output_key).shape[-1]

    def step(self) -> None:
        self.output = None
        for one in self.passes:
            self.output = add_pass(one.run, self.mix, self.output, one.lead, one.chunking, one.shares)

    def release(self) -> None:
        self.output = None

    def figures(self) -> dict[str, Any]:
        assert self.output is not None
        host_bytes = self.mix.nbytes + self.output.nbytes
        return super().figures() | {"output_shape": list(self.output.shape), "track_memory_bytes": host_bytes}

    def result(self) -> dict[str, list[Tensor]]:
        self.step()
        assert self.output is not None
        return {"outputs": [self.output], "main": [self.output]}

    def problem(self) -> str | None:
        assert self.output is not None
        return None if numpy.isfinite(self.output.numpy()).all() else "The stems hold NaN or infinity."


build = Track
