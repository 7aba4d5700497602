"""What `tune suite=track` knows of the user's song: how much of it to time, and what else to try on it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.tuning.excerpt import Tiling, fair_length_s
from bench_runner.tuning.search import Ladder

FIRST_LOOK = "2s"
_OVERLAPS = (0.1, 0.0)


@dataclass(frozen=True)
class Song:
    config: Config
    rate: int
    chunk: int  # the user's own, in samples

    @classmethod
    def as_planned(cls, config: Config) -> "Song | None":
        """None if only the built model can tell its rate or its chunk."""
        file, chunk = getattr(config.suite["track"], "file", None), config.chunk_of("track")
        rate = _about(file).samplerate if file else getattr(config.model, "sample_rate", None)
        return cls(config, rate, chunk.length(rate)) if rate and chunk else None

    @classmethod
    def as_measured(cls, config: Config, row: Row) -> "Song":
        return cls(config, round(row["output_shape"][-1] / row["track_s"]), row["chunk_samples"])

    @property
    def _options(self) -> TrackSpec:
        options = self.config.suite["track"]
        assert isinstance(options, TrackSpec)
        return options

    @property
    def length_s(self) -> float:
        options = self._options
        lengths = [Chunk.parse(options.length).length(self.rate) / self.rate] if options.length else []
        return min(lengths + ([_about(options.file).duration] if options.file else []))

    def excerpt_for(self, sides: Sequence[Tree], needs_seams: bool) -> Tree:
        """The options under which these configs compare as on the whole song, where few chunks are short."""
        length_s = fair_length_s(self.length_s, list(map(self._tiling, sides)), needs_seams)
        is_full = self._options.full_chunks is not False
        return {"length": f"{length_s:g}s", "full_chunks": is_full} if length_s < self.length_s else {}

    def _tiling(self, plain: Tree) -> Tiling:
        own = plain["suite"]["track"]
        size = own["chunk_size"] or plain["chunk_size"]
        chunk = Chunk.parse(size).length(self.rate) if size else self.chunk
        return Tiling(chunk / self.rate, own["overlap"], plain["batch_size"], bool(own["shifts"]))

    @property
    def shows_seams(self) -> bool:
        """Whether each half of the real input has several chunks. In one, any overlap would seem to be lossless."""
        source = self.config.sample_sources("track")[1]
        half_s = self.length_s if source == "data" else _about(tree.get(self.config.plain(), source)).duration / 2
        return bool(min(half_s, self.length_s) >= 2 * self.chunk / self.rate)

    def ladders(self) -> Iterator[Ladder]:
        options, chunk = self._options, self.chunk
        yield [
            {"suite.track.shifts": count}
            for count in sorted({options.shifts // 2, 1}, reverse=True)
            if 0 < count < options.shifts
        ]
        yield [{"suite.track.overlap": share} for share in _OVERLAPS if share < options.overlap]
        if not options.chunk_size:
            yield [{"chunk_size": chunk // 2}, {"chunk_size": chunk // 4}]


def _about(path: str) -> Any:
    import soundfile

    try:
        return soundfile.info(os.fsencode(path))
    except soundfile.SoundFileError as error:
        raise UsageError(f"{path} cannot be read as audio. Convert it to WAV or FLAC. ({error})") from None
