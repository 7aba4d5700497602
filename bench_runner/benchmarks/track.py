"""The `track` benchmark."""

import math
import os
from collections.abc import Callable, Iterator
from itertools import takewhile

import numpy
import torch
from torch import Tensor

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.benchmarks.track_passes import TrackPasses, channels_of, track_length
from bench_runner.benchmarks.verification_input import VERIFIED_CALLS
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import NOISE
from bench_runner.core.columns import Figures
from bench_runner.models.model import Model
from bench_runner.models.tasks import AUDIO_LEVEL
from bench_runner.portable.audio_file import BLOCK, read_blocks
from bench_runner.portable.separator import host_zeros, separate, stream
from bench_runner.portable.streams import StemFiles
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

_HELD_OUT_S = 40
_CALLS_BY_STAGE: dict[str | None, int] = {"screen": 1, "confirm": 2}  # A separator's call takes seconds.
_KEPT_ON_DISK = 2**22  # samples of each stem, after which its file starts over
_REPORT_EVERY_S = 2.0


class TrackBenchmark(Benchmark):
    """Timed: separating one track that is in host memory into stems that are in host memory.

    That is cutting the chunks, copying them to the device, the model, copying back, and the cross-fade,
    for every shift. Reading the file and writing the stems are timed only with `stream`.
    """

    options: TrackSpec

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = self.load_model()
        assert model.audio is not None
        self._rate = model.audio.sample_rate
        self._channels = channels_of(model)
        self._path = self.options.file
        if self.verifying and self.config.verify.input:
            self._path = self.config.verify.input
        sample = self._real_sample()
        if sample is None:
            self._whole = track_length(self.options, self._path, self._rate)
        else:
            self._whole = sample.shape[-1]
        self.facts["track_s"] = self.work_sizes["audio_s"] = self._whole / self._rate
        self._length = min(self._whole, self._needed_length(model))
        if sample is not None:
            self.mix = sample[:, : self._length]
        elif self.verifying or not self.options.stream:
            self.mix = self._load_mix()
        self.convert(model.module)
        self.passes = TrackPasses(self, model, self.options, self._whole)
        self.output: Tensor | None = None
        self._streamed_shape: list[int] = []
        self._is_stream_finite = True
        self._reported_at = 0.0

    def _needed_length(self, model: Model) -> int:
        """Returns how much of the track this process must separate."""
        if self._setup.is_brief and self.options.split:  # A track's memory shows in its first whole batch.
            members = [member for member, _ in model.members] or [model]
            return self.batch_size * max(self.settle_chunk(member)[0] for member in members)
        may_stream = self.options.stream or f"suite.{self.name}.stream" in (self.config.baseline.first_values or ())
        if self.verifying and may_stream:  # A check holds its stems, which a stream is too long for.
            return _HELD_OUT_S * self._rate
        return self._whole

    def _real_sample(self) -> Tensor | None:
        """Returns the audio to verify on, if that is not the track itself."""
        if not self.sample_set:
            return None
        _, source = self.config.sample_sources(self.name)
        if source == "data" or (source != NOISE and self.sample_set != "any"):
            length = Chunk.parse(self.options.length or f"{_HELD_OUT_S}s").length(self._rate)
            return self.samples.track(self._channels, length, self.sample_set == "held_out")
        return None

    def _blocks(self) -> Iterator[Tensor]:
        """Yields the track in blocks, from its file or as noise."""
        if self._path:
            yield from read_blocks(self._path, self._rate, self._channels, self._length)
            return
        generator = numpy.random.default_rng(self.config.input_seed)
        for start in range(0, self._length, BLOCK):
            shape = (self._channels, min(BLOCK, self._length - start))
            yield torch.from_numpy(generator.standard_normal(shape, numpy.float32) * numpy.float32(AUDIO_LEVEL))

    def _load_mix(self) -> Tensor:
        mix = host_zeros(self._channels, self._length)
        for part, block in zip(mix.split(BLOCK, -1), self._blocks(), strict=True):
            part.copy_(block)
        return mix

    def step(self) -> None:
        self.output = None
        self._reported_at = self.device.clock()
        if self.options.stream:
            self._stream()
        else:
            self.output = separate(self.passes.models, self.mix, self._report)

    def _stream(self) -> None:
        """Separates the track block by block into files, which are then deleted."""
        done = 0
        files = None
        for stems in stream(self.passes.models, self._blocks, self._length):
            self._streamed_shape = [*stems.shape[:-1], self._whole]
            self._is_stream_finite &= _is_finite(stems)
            channels = self._channels if stems.shape[-2] == self._channels else 1
            by_source = stems.reshape(-1, channels, stems.shape[-1])
            if files is None:
                paths = [self._setup.cache_dir / f"stem-{os.getpid()}-{index}.wav" for index in range(len(by_source))]
                self._setup.cache_dir.mkdir(exist_ok=True)
                files = StemFiles(paths, by_source.shape[1], self._rate, _KEPT_ON_DISK)
            files.write(by_source)
            for file in files.files:
                if file.tell() > _KEPT_ON_DISK:
                    file.seek(0)
            done += stems.shape[-1]
            self._report(done / self._length)
        assert files is not None
        files.close()
        for path in paths:
            path.unlink()

    def _report(self, share: float) -> None:
        now = self.device.clock()
        if now - self._reported_at > _REPORT_EVERY_S:
            self._reported_at = now
            self._setup.report(f"{share:.0%} of the track")

    def release(self) -> None:
        self.output = None

    def memory_figures(self) -> Figures:
        if self.output is None:
            return {}
        return {"track_memory_bytes": 4 * self._whole * (self._channels + math.prod(self.output.shape[:-1]))}

    def figures(self) -> Figures:
        shape = self._streamed_shape if self.output is None else list(self.output.shape)
        return super().figures() | {"output_shape": shape}

    def calls_to_verify(self) -> Iterator[int]:
        # A long track is many consecutive calls of the model already, and none is on the mode's example.
        wanted = _CALLS_BY_STAGE.get(self.config.verify.stage, VERIFIED_CALLS)
        return takewhile(lambda _: self.passes.calls < wanted, range(1, VERIFIED_CALLS + 1))

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        mix = self.mix
        if call != 1:
            mix = mix.roll(call * mix.shape[-1] // (VERIFIED_CALLS + 1), -1)
        if self.options.stream:
            blocks = stream(self.passes.models, lambda: mix.split(BLOCK, -1), mix.shape[-1])
            stems = torch.cat(list(blocks), -1)
        else:
            stems = self.passes.separate(mix)
        record.add_output(stems[None], None)

    def problem(self) -> str | None:
        is_finite = self._is_stream_finite if self.output is None else _is_finite(self.output)
        if is_finite:
            return None
        return "The stems hold NaN or infinity."


def _is_finite(stems: Tensor) -> bool:
    """Whether all values are finite. It makes no mask of the stems' size."""
    return math.isfinite(stems.numpy().min()) and math.isfinite(stems.numpy().max())
