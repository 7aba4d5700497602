"""An exported separator: whole tracks at any rate, from Python or from a shell."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.portable import separator
from bench_runner.portable.audio_file import read_track
from bench_runner.portable.outputs import main_output
from bench_runner.portable.separator import Passes
from bench_runner.status import DataError, Unsupported

_ZERO_CROSSINGS, _KAISER_BETA = 48, 10.0  # flat to 93% of the band, and 100 dB down beyond it


def resample(audio: Tensor, rate: int, wanted: int) -> Tensor:
    if rate == wanted:
        return audio
    from scipy import signal

    up, down = Fraction(wanted, rate).as_integer_ratio()
    taps: Any = signal.firwin(
        2 * _ZERO_CROSSINGS * max(up, down) + 1, 1 / max(up, down), window=("kaiser", _KAISER_BETA)
    )
    return torch.from_numpy(signal.resample_poly(audio.numpy(), up, down, -1, taps.astype(numpy.float32)))


@dataclass(frozen=True)
class Separator:
    """Call it as the original model, on a batch of chunks, or give `separate` a whole track."""

    models: Sequence[Passes]  # several for a bag of models
    sample_rate: int
    channels: int
    sources: Sequence[str] | None = None
    output_key: str | int | None = None

    def __call__(self, *given: Tensor, **named: Tensor) -> Any:
        outputs = [one.run(*given, **named) for one in self.models]
        if len(outputs) == 1:
            return outputs[0]
        return sum(x * x.new_tensor(one.shares)[:, None, None] for x, one in zip(outputs, self.models, strict=True))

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

    def _stems(self, mix: Tensor) -> Tensor:
        stems = separator.separate([replace(one, run=partial(self._main, one.run)) for one in self.models], mix)
        return stems if stems.dim() == 3 else stems.view(-1, self.channels, mix.shape[-1])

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


def main(load: Callable[[], Separator]) -> None:
    import soundfile

    parser = argparse.ArgumentParser(description="Separates an audio file into one WAV file for each source.")
    parser.add_argument("file", type=Path, help="WAV, FLAC, MP3, Ogg or AIFF")
    parser.add_argument("folder", type=Path, nargs="?", help="for the stems (default: the file's name, and -stems)")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="the same")
    arguments = parser.parse_args()
    folder = arguments.out or arguments.folder or Path(f"{arguments.file.stem}-stems")
    try:
        if not arguments.file.exists():
            raise FileNotFoundError(f"{arguments.file} does not exist.")
        if folder.exists() and any(folder.glob("*.wav")):
            raise FileExistsError(f"{folder} holds WAV files already. Choose another folder.")
        audio, rate = read_track(str(arguments.file))
        folder.mkdir(parents=True, exist_ok=True)
        model = load()
        stems = model.separate(audio, rate)
        names = [re.sub(r"[^\w -]", "_", name) for name in model.sources or ()]
        if len(set(names)) != len(stems):
            names = [f"source_{place + 1}" for place in range(len(stems))]
        for name, stem in zip(names, stems, strict=True):
            with (file := folder / f"{name}.wav").open("xb") as opened:
                soundfile.write(opened, stem.T.numpy(), rate, "FLOAT", format="WAV")  # which never clips
            print(file)
    except (OSError, ValueError, DataError, Unsupported, soundfile.SoundFileError) as error:
        sys.exit(f"{parser.prog}: {error}")
