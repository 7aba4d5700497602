"""`data=stems`: a folder for each track, with a file for each source, as in MUSDB-HQ."""

import bisect
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from bench_runner.config.chunk import Chunk
from bench_runner.config.listing import list_folder
from bench_runner.data.items import Items, Wanted
from bench_runner.data.left_out import left_out, names_with_suffix
from bench_runner.data.splits import within_split
from bench_runner.portable.audio_file import SUFFIXES, length_of, read_audio
from bench_runner.portable.separator import host_zeros
from bench_runner.separation.spec import StemsData
from bench_runner.status import DataError

_MUSDB = ("drums", "bass", "other", "vocals")
_MIXTURES = ("mixture", "mix", "linear_mixture")
_THE_REST = ("other", "instrumental", "accompaniment", "no_vocals")  # names for whatever else is in the mixture

Folders = dict[str, dict[str, str]]  # for each track's folder, the file of each source


@dataclass(frozen=True)
class Track:
    name: str
    files: list[str]  # in the order of the data set's sources
    lengths: list[int]  # of each file, in samples

    @property
    def length(self) -> int:
        return max(self.lengths)


class Stems(Items):
    """An item is a segment of every source, as (sources, channels, time). Only that segment is read."""

    def __init__(self, config: StemsData, wanted: Wanted) -> None:
        if len(wanted.shape) != 2 or not wanted.sample_rate:
            raise DataError(f"Stems need a model that takes [batch, channels, chunk], not {list(wanted.shape)}.")
        self._sample_rate = wanted.sample_rate
        self._channels, chunk_length = wanted.shape
        listing = list_folder(Path(config.path), wanted.with_dotted)
        split, names = within_split(names_with_suffix(listing, SUFFIXES), config.split, wanted, where=config.path)
        folders = _track_folders(config.path, split, names)

        self.sources = [name.lower() for name in config.sources or _sources_in(folders, wanted.sources)]
        self.outputs = list(config.sources or wanted.sources or self.sources)  # the names of the model's outputs
        self.routing = _routing(self.sources, [name.lower() for name in self.outputs], config.path)

        root = os.path.commonpath([Path(folder).parent for folder in folders])
        broken = {str(Path(config.path, name)) for name in listing.broken}
        intact = {folder: files for folder, files in folders.items() if broken.isdisjoint(map(files.get, self.sources))}
        if not intact:
            raise DataError(f"Each track of {config.path} has a link that leads nowhere, such as {min(broken)}.")
        self.tracks = [self._track(folder, files, root) for folder, files in intact.items()]
        _check_lengths(self.tracks, wanted)
        used = {split + name for name in names if str(Path(config.path, split, name).parent) in intact}
        for warning in left_out(listing, SUFFIXES, used=used, within=(split,), why="A file is in no whole track"):
            wanted.warn(warning)

        shift = Chunk.parse(config.shift).length(self._sample_rate) if config.shift else 0
        self._segment_length = chunk_length + shift
        self._stride = shift or chunk_length
        # The index of each track's first segment, and last the number of all segments.
        self._first_indices = [0, *accumulate(map(self._count_segments, self.tracks))]

    def _track(self, folder: str, files: dict[str, str], root: str) -> Track:
        for source in self.sources:
            if source not in files:
                raise DataError(f"{folder} has no {source}.wav or .flac. Add it, or set data.sources.")
        paths = [files[source] for source in self.sources]
        lengths = [length_of(path, self._sample_rate) for path in paths]
        return Track(os.path.relpath(folder, root), paths, lengths)

    def _count_segments(self, track: Track) -> int:
        return max(0, math.ceil((track.length - self._segment_length) / self._stride)) + 1

    def __len__(self) -> int:
        return self._first_indices[-1]

    def read(self, index: int) -> Tensor:
        track_index = bisect.bisect_right(self._first_indices, index) - 1
        start = (index - self._first_indices[track_index]) * self._stride
        return self.segment(self.tracks[track_index], start, self._segment_length)

    def segment(self, track: Track, start: int, length: int) -> Tensor:
        """A part of every source of a track, with silence beyond a file's end."""
        stems = host_zeros(len(track.files), self._channels, length)
        for stem, path, total in zip(stems, track.files, track.lengths, strict=True):
            samples = read_audio(path, self._sample_rate, self._channels, length=length, start=start, total=total)
            stem[:, : samples.shape[1]] = samples
        return stems


def _check_lengths(tracks: Sequence[Track], wanted: Wanted) -> None:
    """Warns of tracks whose stems differ in length. Where the model is scored on them, that is an error."""
    uneven = [track for track in tracks if min(track.lengths) < track.length]
    if not uneven:
        return
    track = uneven[0]
    shortest = min(track.lengths)
    example = f"{track.files[track.lengths.index(shortest)]} has {shortest:,} of {track.length:,} samples"
    if wanted.needs_labels and not wanted.is_training:
        raise DataError(f"A track's stems differ in length, so mend or remove it: {example}.")
    wanted.warn(f"In {len(uneven):,} of the tracks the stems differ in length, and are padded with silence: {example}.")


def _track_folders(root: str, split: str, names: list[str]) -> Folders:
    """Groups a split's files into tracks. Of two files for one source, the one in the preferred format counts."""
    folders: Folders = {}
    for name in names:
        path = Path(root, split, name)
        files = folders.setdefault(str(path.parent), {})
        source = path.stem.lower()
        if source not in files or _format_rank(str(path)) < _format_rank(files[source]):
            files[source] = str(path)
    if len(folders) > 1:
        folders.pop(str(Path(root, split)), None)  # loose files beside the tracks
    if not folders:
        raise DataError(f"{root} holds no audio. It should have a folder for each track, with a file for each source.")
    return folders


def _format_rank(path: str) -> int:
    return SUFFIXES.index(Path(path).suffix.lower())


def _sources_in(folders: Folders, model_sources: Sequence[str] | None) -> Sequence[str]:
    """The sources to read. Where MUSDB's four are there, further ones count only if the model separates any of them."""
    present = {source for files in folders.values() for source in files} - set(_MIXTURES)
    if not present >= set(_MUSDB):
        return sorted(present)
    further = present - {*_MUSDB, *_THE_REST}  # not the accompaniment, which is a sum of the others
    if further & {source.lower() for source in model_sources or ()}:
        return sorted({*_MUSDB, *further})
    return _MUSDB


def _routing(sources: list[str], outputs: list[str], where: str) -> Tensor | None:
    """A matrix of the sources that add up to each of the model's outputs. None if those are the sources themselves."""
    if outputs == sources:
        return None
    rest = [name for name in sources if name not in outputs or name in _THE_REST]
    is_alone = len(outputs) == 1  # A model of `other` alone may mean that stem, and one of `instrumental` cannot.
    rows = []
    for output in outputs:
        if output in sources and (output not in _THE_REST or is_alone):
            parts = [output]
        elif output == "other" and not is_alone:  # Beside drums, it holds the vocals too.
            parts = rest
        elif output in _THE_REST:
            parts = [name for name in rest if name != "vocals"]
        else:
            raise DataError(f"The model separates {output}, and {where} has {', '.join(sources)}. Set data.sources.")
        rows.append([float(name in parts) for name in sources])
    return torch.tensor(rows)


def targets_of(stems: Tensor, routing: Tensor | None) -> Tensor:
    """What the model should return for stems of shape (..., sources, channels, time)."""
    if routing is None:
        return stems
    return (routing[:, :, None, None] * stems.unsqueeze(-4)).sum(-3)


build = Stems
