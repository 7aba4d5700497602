"""What `tune suite=track` knows of the user's song: how much of it to time, and what else to try on it."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench_runner import tree
from bench_runner.analysis.search.excerpt import Tiling, fair_length_s
from bench_runner.analysis.tuning import Ladder
from bench_runner.config.config import Config
from bench_runner.specs.benchmarks import TrackSpec
from bench_runner.specs.chunk import Chunk
from bench_runner.store.rows import Row
from bench_runner.tree import Tree

FIRST_LOOK = "2s"
_LEAST_STEP_S = 1.0
_OVERLAPS = (0.1, 0.0)


@dataclass(frozen=True)
class Song:
    config: Config
    first: Row  # of a few seconds, in the user's own setting

    @property
    def _options(self) -> TrackSpec:
        options = self.config.suite["track"]
        assert isinstance(options, TrackSpec)
        return options

    @property
    def _rate(self) -> int:
        return round(float(self.first["output_shape"][-1] / self.first["track_s"]))

    @property
    def _chunk_s(self) -> float:
        return float(self.first["chunk_samples"] / self._rate)

    @property
    def length_s(self) -> float:
        options = self._options
        lengths = [Chunk.parse(options.length).length(self._rate) / self._rate] if options.length else []
        return min(lengths + ([_seconds_in(options.file)] if options.file else []))

    def length_for(self, *sides: Tree) -> str | None:
        """Of an excerpt on which these configs compare as on the whole song. None if that takes all of it."""
        least_s = _LEAST_STEP_S * self.first["realtime_factor"]
        length_s = fair_length_s(self.length_s, least_s, list(map(self._tiling, sides)))
        return f"{length_s:g}s" if length_s < self.length_s else None

    def _tiling(self, plain: Tree) -> Tiling:
        own = plain["suite"]["track"]
        chunk = own["chunk_size"] or plain["chunk_size"]
        chunk_s = Chunk.parse(chunk).length(self._rate) / self._rate if chunk else self._chunk_s
        return Tiling(chunk_s, own["overlap"], plain["batch_size"], bool(own["shifts"]))

    @property
    def shows_seams(self) -> bool:
        """Whether each half of the real input has several chunks. In one, any overlap would seem to be lossless."""
        source = self.config.sample_sources("track")[1]
        half_s = self.length_s if source == "data" else _seconds_in(tree.get(self.config.plain(), source)) / 2
        return min(half_s, self.length_s) >= 2 * self._chunk_s

    def ladders(self) -> Iterator[Ladder]:
        options, chunk = self._options, self.first["chunk_samples"]
        yield [
            {"suite.track.shifts": count}
            for count in sorted({options.shifts // 2, 1}, reverse=True)
            if 0 < count < options.shifts
        ]
        yield [{"suite.track.overlap": share} for share in _OVERLAPS if share < options.overlap]
        if not options.chunk_size:
            yield [{"chunk_size": chunk // 2}, {"chunk_size": chunk // 4}]


def _seconds_in(path: str) -> float:
    import soundfile

    return float(soundfile.info(path).duration)
