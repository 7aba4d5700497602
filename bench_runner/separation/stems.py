"""A folder for each track, with a file for each source, as in MUSDB-HQ."""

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
from bench_runner.data.left_out import left_out, of_kind
from bench_runner.data.spec import StemsData
from bench_runner.data.splits import within_split
from bench_runner.portable.audio_file import SUFFIXES, length_of, read_audio
from bench_runner.portable.separator import host_zeros
from bench_runner.status import DataError

_MUSDB = ("drums", "bass", "other", "vocals")
_MIXTURES = ("mixture", "mix", "linear_mixture")
_THE_REST = ("other", "instrumental", "accompaniment", "no_vocals")


@dataclass(frozen=True)
class Track:
    name: str
    files: list[str]  # in the order of the data set's sources
    lengths: list[int]

    @property
    def length(self) -> int:
        return max(self.lengths)


class Stems(Items):
    """An item is a segment of every source, as (sources, channels, time). Only that segment is read."""

    def __init__(self, config: StemsData, wanted: Wanted) -> None:
        if len(wanted.shape) != 2 or not wanted.sample_rate:
            raise DataError(f"Stems need a model that takes [batch, channels, chunk], not {list(wanted.shape)}.")
        self._rate, self._channels = wanted.sample_rate, wanted.shape[0]
        listing = list_folder(Path(config.path), wanted.with_dotted)
        split, names = within_split(
            of_kind(listing, SUFFIXES), config.split, wanted.is_training, config.path, wanted.warn
        )
        folders = _track_folders(config, split, names)
        self.sources = [name.lower() for name in config.sources or _sources_in(folders, wanted.sources)]
        self.outputs = list(config.sources or wanted.sources or self.sources)
        self.routing = _routing(self.sources, [name.lower() for name in self.outputs], config.path)
        top = os.path.commonpath([Path(folder).parent for folder in folders])
        broken = {str(Path(config.path, name)) for name in listing.broken}
        whole = {folder: files for folder, files in folders.items() if not broken & set(map(files.get, self.sources))}
        if not whole:
            raise DataError(f"Each track of {config.path} has a link that leads nowhere, such as {min(broken)}.")
        self._uneven: list[str] = []
        self.tracks = [self._track(folder, files, top) for folder, files in whole.items()]
        if self._uneven and wanted.needs_labels and not wanted.is_training:
            raise DataError(f"A track's stems differ in length, so mend or remove it: {self._uneven[0]}.")
        if self._uneven:
            wanted.warn(
                f"In {len(self._uneven):,} of the tracks the stems differ in length, and are padded with silence: "
                f"{self._uneven[0]}."
            )
        used = {split + name for name in names if str(Path(config.path, split, name).parent) in whole}
        for warning in left_out(listing, SUFFIXES, used, (split,), "A file is in no whole track"):
            wanted.warn(warning)
        shift = Chunk.parse(config.shift).length(self._rate) if config.shift else 0
        self._length, self._stride = wanted.shape[1] + shift, shift or wanted.shape[1]
        counts = (max(0, math.ceil((track.length - self._length) / self._stride)) + 1 for track in self.tracks)
        self._firsts = [0, *accumulate(counts)]

    def _track(self, folder: str, files: dict[str, str], top: str) -> Track:
        if missing := [name for name in self.sources if name not in files]:
            raise DataError(f"{folder} has no {missing[0]}.wav or .flac. Add it, or set data.sources.")
        paths = [files[name] for name in self.sources]
        lengths = [length_of(path, self._rate) for path in paths]
        if (shortest := min(lengths)) < (longest := max(lengths)):
            self._uneven.append(f"{paths[lengths.index(shortest)]} has {shortest:,} of {longest:,} samples")
        return Track(os.path.relpath(folder, top), paths, lengths)

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, index: int) -> Tensor:
        number = bisect.bisect_right(self._firsts, index) - 1
        return self.segment(self.tracks[number], (index - self._firsts[number]) * self._stride, self._length)

    def segment(self, track: Track, start: int, length: int) -> Tensor:
        """With silence beyond a file's end."""
        stems = host_zeros(len(track.files), self._channels, length)
        for stem, path, total in zip(stems, track.files, track.lengths, strict=True):
            samples = read_audio(path, self._rate, self._channels, length, start, total)
            stem[:, : samples.shape[1]] = samples
        return stems


def _track_folders(config: StemsData, split: str, names: list[str]) -> dict[str, dict[str, str]]:
    """Each folder's files, by source."""
    folders: dict[str, dict[str, str]] = {}
    for path in (Path(config.path, split, name) for name in names):
        files, source = folders.setdefault(str(path.parent), {}), path.stem.lower()
        files[source] = min(files.get(source, str(path)), str(path), key=_preference)
    if len(folders) > 1:
        folders.pop(str(Path(config.path, split)), None)  # loose files beside the tracks
    if not folders:
        raise DataError(
            f"{config.path} holds no audio. It should have a folder for each track, with a file for each source."
        )
    return folders


def _preference(path: str) -> int:
    return SUFFIXES.index(Path(path).suffix.lower())


def _sources_in(folders: dict[str, dict[str, str]], of_model: Sequence[str] | None) -> Sequence[str]:
    found = {name for files in folders.values() for name in files} - set(_MIXTURES)
    if not found >= set(_MUSDB):
        return sorted(found)
    further = found - {*_MUSDB, *_THE_REST}  # not the accompaniment, which is a sum of the others
    return sorted({*_MUSDB, *further}) if further & {name.lower() for name in of_model or ()} else _MUSDB


def _routing(sources: list[str], outputs: list[str], where: str) -> Tensor | None:
    """For each of the model's outputs, the sources that add up to it. None if they are the sources themselves."""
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
    return stems if routing is None else (routing[:, :, None, None] * stems.unsqueeze(-4)).sum(-3)


build = Stems
