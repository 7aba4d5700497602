"""What `tune suite=track` knows of the user's song, and how much of it a probe has to separate."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.tuning.excerpt import Tiling, fair_length_s


@dataclass(frozen=True)
class Song:
    """A track that is separated in chunks, with the user's own options."""

    config: Config
    sample_rate: int
    chunk_samples: int

    @classmethod
    def as_planned(cls, config: Config) -> Self | None:
        """Returns the song as the config describes it, or None if only the built model knows its rate or its chunk."""
        file = _track_options(config).file
        sample_rate = getattr(config.model, "sample_rate", None)
        if file:
            sample_rate = _audio_info(file).samplerate
        chunk = config.chunk_of("track")
        if not (sample_rate and chunk):
            return None
        return cls(config, sample_rate, chunk.length(sample_rate))

    @classmethod
    def as_measured(cls, config: Config, row: Row) -> Self:
        """Returns the song with the rate and the chunk of a row that has run."""
        assert row["track_s"] is not None and row["chunk_samples"] is not None
        return cls(config, round(row["output_shape"][-1] / row["track_s"]), row["chunk_samples"])

    @property
    def options(self) -> TrackSpec:
        return _track_options(self.config)

    @property
    def length_s(self) -> float:
        lengths_s = []
        if self.options.length:
            lengths_s.append(Chunk.parse(self.options.length).length(self.sample_rate) / self.sample_rate)
        if self.options.file:
            lengths_s.append(_audio_info(self.options.file).duration)
        return min(lengths_s)

    @property
    def shows_seams(self) -> bool:
        """Whether each half of the real input has several chunks. In one, any overlap would seem to be lossless."""
        _, source_key = self.config.sample_sources("track")
        checked_s = self.length_s
        if source_key != "data":
            checked_s = min(checked_s, _audio_info(tree.get(self.config.plain(), source_key)).duration / 2)
        return checked_s >= 2 * self.chunk_samples / self.sample_rate

    def excerpt_for(self, plains: Sequence[Tree], needs_seams: bool) -> Tree:
        """Returns the track options under which these configs compare as they would on the whole song."""
        length_s = fair_length_s(self.length_s, [self._tiling(plain) for plain in plains], needs_seams)
        if length_s >= self.length_s:
            return {}
        # In a whole song, few chunks are short.
        return {"length": f"{length_s:g}s", "full_chunks": self.options.full_chunks is not False}

    def _tiling(self, plain: Tree) -> Tiling:
        track = plain["suite"]["track"]
        chunk_size = track["chunk_size"] or plain["chunk_size"]
        samples = self.chunk_samples
        if chunk_size:
            samples = Chunk.parse(chunk_size).length(self.sample_rate)
        return Tiling(
            chunk_s=samples / self.sample_rate,
            overlap=track["overlap"],
            batch_size=plain["batch_size"],
            is_shifted=bool(track["shifts"]),
        )


def _track_options(config: Config) -> TrackSpec:
    options = config.suite["track"]
    assert isinstance(options, TrackSpec)
    return options


def _audio_info(path: str) -> Any:
    import soundfile

    try:
        return soundfile.info(os.fsencode(path))
    except soundfile.SoundFileError as error:
        raise UsageError(f"{path} cannot be read as audio. Convert it to WAV or FLAC. ({error})") from None
