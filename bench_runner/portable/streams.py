"""Audio that comes and goes in blocks, each with time as its last axis."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

# The resampling filter is flat to 93% of the band, and 100 dB down beyond it.
_ZERO_CROSSINGS = 48
_KAISER_BETA = 10.0
_MOST_WAV_BYTES = 2**32 - 2**16


class SlidingWindow:
    """The part of a stream that is still needed, in memory that numpy owns."""

    def __init__(self, blocks: Iterable[Tensor]) -> None:
        self._blocks = iter(blocks)
        self._held = next(self._blocks).numpy()
        self._start = 0

    def read(self, start: int, end: int) -> Tensor:
        """The samples from `start` to `end`, or fewer if the stream ends before."""
        parts = [self._held]
        held_to = self._start + self._held.shape[-1]
        while held_to < end:
            block = next(self._blocks, None)
            if block is None:
                break
            parts.append(block.numpy())
            held_to += block.shape[-1]
        if len(parts) > 1:
            self._held = numpy.concatenate(parts, -1)
        return torch.from_numpy(self._held[..., start - self._start : end - self._start])

    def forget(self, before: int) -> None:
        dropped = min(max(0, before - self._start), self._held.shape[-1])
        self._held = self._held[..., dropped:]
        self._start += dropped


def resample(audio: Tensor, rate: int, wanted: int) -> Tensor:
    return torch.cat(list(resampled([audio], rate, wanted)), -1) if rate != wanted else audio


def resampled(blocks: Iterable[Tensor], rate: int, wanted: int) -> Iterator[Tensor]:
    """The stream at another rate. Each block is filtered with a margin of the filter's length, so no seam shows."""
    if rate == wanted:
        yield from blocks
        return
    from scipy import signal

    up, down = Fraction(wanted, rate).as_integer_ratio()
    reach = _ZERO_CROSSINGS * max(up, down)
    taps: Any = signal.firwin(2 * reach + 1, 1 / max(up, down), window=("kaiser", _KAISER_BETA))
    margin = (reach // (up * down) + 1) * down
    size = max(2**17 // down * down, 16 * margin)
    stream = SlidingWindow(blocks)
    start = 0
    while True:
        first = max(0, start - margin)
        padded = stream.read(first, start + size + margin)
        if padded.shape[-1] <= start - first:
            return
        filtered = signal.resample_poly(padded.numpy(), up, down, -1, taps.astype(numpy.float32))
        skipped = (start - first) * up // down
        yield torch.from_numpy(filtered[..., skipped : skipped + size * up // down])
        start += size
        stream.forget(start - margin)


def cut(blocks: Iterable[Tensor], length: int) -> Iterator[Tensor]:
    """The first `length` samples of a stream."""
    for block in blocks:
        yield block[..., :length]
        length -= block.shape[-1]
        if length <= 0:
            return


class StemFiles(ExitStack):
    """One WAV file of floats for each source, which never clips. Beyond WAV's 4 GiB they are RF64."""

    def __init__(self, paths: Sequence[Path], channels: int, rate: int, length: int) -> None:
        import soundfile

        super().__init__()
        kind = "WAV" if 4 * channels * length < _MOST_WAV_BYTES else "RF64"
        self.files = [
            self.enter_context(soundfile.SoundFile(bytes(path), "w", rate, channels, "FLOAT", format=kind))
            for path in paths
        ]

    def write(self, stems: Tensor) -> None:
        for file, stem in zip(self.files, stems.numpy(), strict=True):
            file.write(stem.T)
