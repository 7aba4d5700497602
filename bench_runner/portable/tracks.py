"""An exported separator: whole tracks at any rate, from Python or from a shell."""

import argparse
import math
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable import separator
from bench_runner.portable.audio_file import length_of, rate_and_channels, read_blocks
from bench_runner.portable.outputs import main_output
from bench_runner.portable.separator import Passes
from bench_runner.portable.streams import StemFiles, cut, resample, resampled
from bench_runner.portable.unfinished import unfinished_folder
from bench_runner.status import DataError, Unsupported

Blocks = Callable[[], Iterable[Tensor]]  # a track from its start


@dataclass(frozen=True)
class Separator:
    """A separation model. Call it as the original, on a batch of chunks, or give `separate` a whole track."""

    models: Sequence[Passes]  # several for a bag of models
    sample_rate: int
    channels: int
    sources: Sequence[str] | None = None
    output_key: str | int | None = None

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Any:
        outputs = [model.run(*args, **kwargs) for model in self.models]
        if len(outputs) == 1:
            return outputs[0]
        return sum(x * x.new_tensor(model.shares)[:, None, None] for x, model in zip(outputs, self.models, strict=True))

    def separate(self, audio: Any, sample_rate: int) -> Tensor:
        """From [channels, time] to [sources, channels, time], on the CPU, with the audio's rate and channels."""
        track = self._checked(audio, sample_rate)
        mix = resample(track, int(sample_rate), self.sample_rate)
        if len(mix) == self.channels:
            stems = self._stems(mix)
        elif len(mix) == 1:
            stems = self._stems(mix.expand(self.channels, -1)).mean(1, keepdim=True)
        else:
            stems = torch.cat([self._stems(channel[None]) for channel in mix], 1)
        return resample(stems, self.sample_rate, int(sample_rate))[..., : track.shape[-1]]

    def stream(self, blocks: Blocks, channels: int, length: int, sample_rate: int) -> Iterator[Tensor]:
        """What `separate` gives, in blocks, and in memory that does not grow with the track."""

        def stems_of(choose: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
            def mix() -> Iterator[Tensor]:
                checked = (self._checked(x, sample_rate) for x in blocks())
                return map(choose, resampled(checked, sample_rate, self.sample_rate))

            resampled_length = math.ceil(Fraction(length * self.sample_rate, sample_rate))
            return map(self._by_source, separator.stream(self._passes, mix, resampled_length))

        if channels == self.channels:
            stems = stems_of(lambda x: x)
        elif channels == 1:
            stems = (x.mean(1, keepdim=True) for x in stems_of(lambda x: x.expand(self.channels, -1)))
        else:
            each = [stems_of(itemgetter(slice(channel, channel + 1))) for channel in range(channels)]
            stems = (torch.cat(parts, 1) for parts in zip(*each, strict=True))
        return cut(resampled(stems, self.sample_rate, sample_rate), length)

    @property
    def _passes(self) -> list[Passes]:
        return [replace(model, run=partial(self._main, model.run)) for model in self.models]

    def _stems(self, mix: Tensor) -> Tensor:
        return self._by_source(separator.separate(self._passes, mix))

    def _by_source(self, stems: Tensor) -> Tensor:
        return stems if stems.dim() == 3 else stems.unflatten(0, (-1, self.channels))

    def _main(self, run: Callable[[Tensor], Any], chunks: Tensor) -> Tensor:
        return main_output(run(chunks), self.output_key)

    def _checked(self, audio: Any, sample_rate: int) -> Tensor:
        track = torch.atleast_2d(torch.as_tensor(audio).detach())
        if not track.is_floating_point():
            raise TypeError(f"The audio must hold floats from -1 to 1, not {track.dtype}.")
        most = 8 if self.channels == 1 else 1  # A mono model takes the channels one by one.
        if track.dim() != 2 or not track.numel() or not (len(track) == self.channels or len(track) <= most):
            channels = f"up to {most}" if self.channels == 1 else f"1 or {self.channels}"
            raise ValueError(
                f"The audio must have the shape [channels, time], with {channels} channels and some samples, "
                f"not {list(track.shape)}."
            )
        if not 1000 <= sample_rate <= 768_000 or sample_rate % 1:
            raise ValueError(f"sample_rate must be a whole number from 1,000 to 768,000, not {sample_rate}.")
        if not track.isfinite().all():
            raise ValueError("The audio holds NaN or infinity.")
        return track.to("cpu", torch.float32)


def _separate_file(load: Callable[[], Separator], path: str, folder: Path) -> list[Path]:
    """Writes a file's stems into `folder`. They get their names only once they are whole."""
    rate, channels = rate_and_channels(path)
    length = length_of(path, rate)
    folder.mkdir(parents=True, exist_ok=True)
    model = load()
    blocks = model.stream(partial(read_blocks, path, rate, channels, length), channels, length, rate)
    first = next(blocks)
    names = [re.sub(r"[^\w -]", "_", name) for name in model.sources or ()]
    if len(set(names)) != len(first):
        names = [f"source_{place + 1}" for place in range(len(first))]
    with unfinished_folder(folder) as scratch:
        paths = [Path(scratch, f"{name}.wav") for name in names]
        with StemFiles(paths, channels, rate, length) as files:
            for stems in chain([first], blocks):
                files.write(stems)
        return [unfinished.rename(folder / unfinished.name) for unfinished in paths]


def main(load: Callable[[], Separator]) -> None:
    """The command line of an exported separator's model.py."""
    import soundfile

    parser = argparse.ArgumentParser(description="Separates an audio file into one WAV file for each source.")
    parser.add_argument("file", type=Path, help="WAV, FLAC, MP3, Ogg or AIFF")
    parser.add_argument("folder", type=Path, nargs="?", help="for the stems (default: the file's name, and -stems)")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="the same")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    folder = arguments.out or arguments.folder or Path(f"{arguments.file.stem}-stems")
    try:
        if not arguments.file.exists():
            raise FileNotFoundError(f"{arguments.file} does not exist.")
        if folder.exists() and any(folder.glob("*.wav")):
            raise FileExistsError(f"{folder} holds WAV files already. Choose another folder.")
        print(*_separate_file(load, str(arguments.file), folder), sep="\n")
    except (OSError, ValueError, DataError, Unsupported, soundfile.SoundFileError) as error:
        sys.exit(f"{parser.prog}: {error}")
