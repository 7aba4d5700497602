"""The `track` benchmark."""

from collections.abc import Callable, Iterator
from itertools import takewhile

import numpy
import torch
from torch import Tensor

from bench_runner.benchmarks.benchmark import VERIFIED_CALLS, Benchmark, Setup
from bench_runner.benchmarks.track_passes import TrackPasses, channels_of
from bench_runner.config.config import NOISE
from bench_runner.models.checking.transcript import Transcript
from bench_runner.models.tasks import AUDIO_LEVEL
from bench_runner.portable.audio_file import read_audio
from bench_runner.specs.benchmarks import TrackSpec
from bench_runner.specs.chunk import Chunk
from bench_runner.specs.columns import ByColumn

_HELD_OUT_S = 40
_CALLS_BY_STAGE: dict[str | None, int] = {"screen": 1, "confirm": 2}  # A separator's call takes seconds.


class Separating(Benchmark):
    """Timed: separating one track that is in host memory into stems that are in host memory.

    That is cutting the chunks, copying them to the device, the model, copying back, and the cross-fade,
    for every shift. Reading the file is not timed.
    """

    options: TrackSpec

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = self.load_model()
        channels = channels_of(model)
        assert model.audio is not None
        self.mix = self._load_mix(model.audio.sample_rate, channels)
        self.facts["track_s"] = self.workload["audio_s"] = self.mix.shape[-1] / model.audio.sample_rate
        self.convert(model.module)
        self.passes = TrackPasses(self, model, self.options, self.mix.shape[-1])
        self.output: Tensor | None = None

    def _load_mix(self, sample_rate: int, channels: int) -> Tensor:
        length = Chunk.parse(self.options.length).length(sample_rate) if self.options.length else None
        source = self.config.sample_sources(self.name)[1] if self.sample_set else NOISE
        if source == "data" or (source != NOISE and self.sample_set != "any"):
            return self.samples.track(channels, length or _HELD_OUT_S * sample_rate)
        if path := (self.verifying and self.config.verify.input) or self.options.file:
            return read_audio(path, sample_rate, channels, length)
        assert length is not None
        noise = numpy.random.default_rng(self.config.input_seed).standard_normal((channels, length), numpy.float32)
        return torch.from_numpy(noise).mul_(AUDIO_LEVEL)

    def step(self) -> None:
        self.output = None
        self.output = self.passes.separate(self.mix)

    def release(self) -> None:
        self.output = None

    def figures(self) -> ByColumn:
        assert self.output is not None
        host_bytes = self.mix.nbytes + self.output.nbytes
        return super().figures() | {"output_shape": list(self.output.shape), "track_memory_bytes": host_bytes}

    def calls_to_verify(self) -> Iterator[int]:
        """A long track is many consecutive calls of the model already, and none is on the mode's example."""
        wanted = _CALLS_BY_STAGE.get(self.config.verify.stage, VERIFIED_CALLS)
        return takewhile(lambda _: self.passes.calls < wanted, range(1, VERIFIED_CALLS + 1))

    def record_call(self, call: int, record: Transcript, reseed: Callable[[], None]) -> None:
        mix = self.mix if call == 1 else self.mix.roll(call * self.mix.shape[-1] // (VERIFIED_CALLS + 1), -1)
        record.add_output(self.passes.separate(mix), None)

    def problem(self) -> str | None:
        assert self.output is not None
        return None if numpy.isfinite(self.output.numpy()).all() else "The stems hold NaN or infinity."
