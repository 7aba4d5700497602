"""Separates a whole track in overlapping chunks, with the arithmetic of `demucs.apply.apply_model`, or of MSST's
`demix`.

The track and its stems stay in host memory that numpy owns, so torch's allocator holds only the model
and one batch, however long the track is.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, islice
from typing import Literal, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from bench_runner.portable.streams import SlidingWindow

Reader = Callable[[int, int], Tensor]  # from a start and an end to the track between them, as (channels, time)
_BLOCK = 2**16


def host_zeros(*shape: int) -> Tensor:
    return torch.from_numpy(numpy.zeros(shape, numpy.float32))


@dataclass(frozen=True)
class Chunking:
    """How one model covers a track."""

    length: int | None  # of a chunk's output; None takes the whole track at once
    input_length: int | Callable[[int], int]  # what the model is given: always that, or to get so many samples back
    overlap: float
    batch_size: int
    fills_batches: bool = False
    is_centred: bool = True
    # How chunks are joined: by Demucs's triangles, by MSST's short fades between mirrored ends, or by their plain mean.
    joining: Literal["triangles", "fades", "mean"] = "triangles"
    normalises: bool = False  # the whole track, by the mean and deviation of its mono mix

    @property
    def stride(self) -> int | None:
        rounding = 0 if self.joining == "triangles" else 1e-6  # MSST divides whole numbers.
        return self.length and max(1, int((1 - self.overlap) * self.length + rounding))

    def border(self, track_length: int) -> int:
        """How much of the track is mirrored at each end."""
        border = (self.length or 0) - (self.stride or 0)
        return border if self.joining == "fades" and track_length > 2 * border else 0

    def input_for(self, length: int) -> int:
        return self.input_length if isinstance(self.input_length, int) else self.input_length(length)


@dataclass(frozen=True)
class Passes:
    """One model's passes over a track."""

    run: Callable[[Tensor], Tensor]
    chunking: Chunking
    leads: Sequence[int] = (0,)  # the samples of silence that each pass starts with
    shares: Sequence[float] = (1.0,)  # the model's weight in the stems: for all sources, or for each


@dataclass(frozen=True)
class _Piece:
    """One chunk of a pass."""

    start: int  # within its pass
    length: int
    input_length: int


def _pieces(total: int, chunking: Chunking) -> Iterator[_Piece]:
    length = chunking.length or total
    for start in range(0, total, chunking.stride or total):
        chunk_length = min(length, total - start)
        yield _Piece(start, chunk_length, chunking.input_for(chunk_length))


def batches(total: int, chunking: Chunking) -> Iterator[list[_Piece]]:
    for _, alike in groupby(_pieces(total, chunking), lambda piece: piece.input_length):
        while batch := list(islice(alike, chunking.batch_size)):
            yield batch


def separate(models: Sequence[Passes], mix: Tensor, on_batch: Callable[[float], None] = lambda share: None) -> Tensor:
    """The track's stems. `on_batch` is told the share of the track that is done."""
    length = mix.shape[-1]
    level = _level_of(models, lambda: mix.split(_BLOCK, -1))
    stems = _Stems(length)
    for done, _ in _in_step(models, lambda start, end: level.taken_from(mix[:, start:end]), length, stems):
        on_batch(done / length)
    return level.given_to(stems.take(length))


def stream(models: Sequence[Passes], blocks: Callable[[], Iterable[Tensor]], length: int) -> Iterator[Tensor]:
    """The same stems, in blocks. It holds no more of the track or of them than about one batch covers."""
    level = _level_of(models, blocks)
    mix = SlidingWindow(blocks())
    stems = _Stems(0)
    yielded = 0
    for done, needed in _in_step(models, lambda start, end: level.taken_from(mix.read(start, end)), length, stems):
        mix.forget(needed)
        if done > yielded:
            yielded = done
            yield level.given_to(stems.take(done))


@dataclass(frozen=True)
class _Level:
    """The mean and deviation that a track is normalised by."""

    mean: float = 0.0
    deviation: float = 1.0

    def taken_from(self, audio: Tensor) -> Tensor:
        return audio if self == _Level() else (audio - self.mean) / self.deviation

    def given_to(self, stems: Tensor) -> Tensor:
        return stems if self == _Level() else stems.mul_(self.deviation).add_(self.mean)


def _level_of(models: Sequence[Passes], blocks: Callable[[], Iterable[Tensor]]) -> _Level:
    if not models[0].chunking.normalises:
        return _Level()
    count = 0
    total = 0.0
    squares = 0.0
    for block in blocks():
        mono = block.numpy().mean(0, dtype=numpy.float64)
        count += len(mono)
        total += mono.sum()
        squares += mono @ mono
    deviation = math.sqrt(max(0.0, squares / count - (total / count) ** 2))
    return _Level(float(total / count), deviation if deviation > torch.finfo().eps else 1.0)


class _Stems:
    """The stems that the passes add to, from the first sample that has not been taken."""

    def __init__(self, length: int) -> None:
        """With a `length` of 0, the buffer grows as it is needed."""
        self._held: Tensor | None = None
        self._start = 0
        self._length = length

    def span(self, shape: Sequence[int], start: int, end: int) -> Tensor:
        if self._held is None or self._start + self._held.shape[-1] < end:
            before = self._held
            self._held = host_zeros(*shape, self._length or 2 * (end - self._start))
            if before is not None:
                self._held[..., : before.shape[-1]] = before
        return self._held[..., start - self._start : end - self._start]

    def take(self, end: int) -> Tensor:
        assert self._held is not None
        taken = self._held[..., : end - self._start]
        self._held = self._held[..., end - self._start :]
        self._start = end
        return taken


class _Progress(NamedTuple):
    done: int  # The stems are whole up to this sample.
    needed: int  # No sample before this one will be read again.


def _in_step(models: Sequence[Passes], read: Reader, length: int, stems: _Stems) -> Iterator[_Progress]:
    """Runs all passes, always going on with the one that is furthest behind. Yields how far all of them are."""
    passes = [_add_pass(model, lead, read, length, stems) for model in models for lead in model.leads]
    progress = [_Progress(0, 0)] * len(passes)
    while min(progress).done < length:
        furthest_behind = progress.index(min(progress))
        progress[furthest_behind] = next(passes[furthest_behind])
        yield _Progress(done=min(progress).done, needed=min(needed for _, needed in progress))


def _add_pass(model: Passes, lead: int, read: Reader, length: int, stems: _Stems) -> Iterator[_Progress]:
    """Adds one pass to `stems`, a batch at a time. It starts `lead` samples of silence before the track."""
    chunking = model.chunking
    border = chunking.border(length)
    total = lead + length + 2 * border
    lead += border
    shares = [share / len(model.leads) for share in model.shares]
    chunk = chunking.length or total
    stride = chunking.stride or total
    window_at = _windows(chunking, total)

    def add(output: Tensor, piece: _Piece) -> None:
        if output.shape[-1] < piece.length:
            raise ValueError(f"The model returned {output.shape[-1]} samples where {piece.length} were needed.")
        skipped = max(0, lead - piece.start)
        wanted = min(piece.length, lead + length - piece.start)  # which leaves a mirrored end out
        if skipped >= wanted:
            return
        first = (output.shape[-1] - piece.length) // 2 if chunking.is_centred else 0
        values = output[..., first + skipped : first + wanted].to("cpu")
        target = stems.span(output.shape[:-1], piece.start + skipped - lead, piece.start + wanted - lead)
        fade = torch.from_numpy(_cross_fade(piece, window_at, stride)[skipped:wanted])
        if len(shares) == 1:
            target.addcmul_(values, fade, value=shares[0])
        else:
            for stem, source, share in zip(target, values, shares, strict=True):
                stem.addcmul_(source, fade, value=share)

    for batch in batches(total, chunking):
        outputs = model.run(_gather(read, batch, chunking, track_length=length, lead=lead, border=border))
        for index, piece in enumerate(batch):
            add(outputs[index], piece)
        del outputs  # before the next batch, or both would count towards the peak
        following = batch[-1].start + stride - lead
        yield _Progress(
            done=min(max(0, following), length), needed=min(following - chunking.input_for(chunk), length - border - 1)
        )


def _windows(chunking: Chunking, total: int) -> Callable[[int], numpy.ndarray]:
    """A function from a chunk's start within the pass to the weights of its samples."""
    chunk = chunking.length or total
    stride = chunking.stride or total
    if chunking.joining == "triangles":
        rising = numpy.arange(1, chunk // 2 + 1)
        falling = numpy.arange(chunk - chunk // 2, 0, -1)
        triangle = numpy.concatenate([rising, falling]).astype(numpy.float32)
        return lambda start: triangle
    fade = chunk // 10 if chunking.joining == "fades" and chunking.length else 0
    ramp = numpy.linspace(0, 1, fade)
    batch_size = chunking.batch_size
    count = math.ceil(total / stride)

    @cache
    def window(fades_in: bool, fades_out: bool) -> numpy.ndarray:
        weights = numpy.ones(chunk, numpy.float32)
        weights[:fade] = ramp if fades_in else 1
        weights[chunk - fade :] = ramp[::-1] if fades_out else 1
        return weights

    def window_at(start: int) -> numpy.ndarray:
        """MSST has one window for a batch. A lone first chunk has no fade in, and the last batch none out."""
        batch_end = min(count, (start // stride // batch_size + 1) * batch_size)
        return window(fades_in=batch_end > 1, fades_out=batch_end == 1 or batch_end < count)

    return window_at


def _cross_fade(piece: _Piece, window_at: Callable[[int], numpy.ndarray], stride: int) -> numpy.ndarray:
    """A chunk's weights, over the sum of all chunks' weights there."""
    weights = window_at(piece.start)
    coverage = numpy.zeros(piece.length, numpy.float32)
    for offset in range(-min(piece.start, (len(weights) - 1) // stride * stride), piece.length, stride):
        start = max(0, offset)
        end = min(piece.length, offset + len(weights))
        coverage[start:end] += window_at(piece.start + offset)[start - offset : end - offset]
    return weights[: piece.length] / numpy.where(coverage > 0, coverage, 1)


def _gather(
    read: Reader, batch: Sequence[_Piece], chunking: Chunking, track_length: int, lead: int, border: int
) -> Tensor:
    """A batch's input: each chunk with its context.

    Beyond the track lies its mirror image for `border` samples, and then silence.
    """
    length = batch[0].input_length
    channels = len(read(0, 0))
    batch_size = chunking.batch_size if chunking.fills_batches else len(batch)
    inputs = torch.zeros(batch_size, channels, length)

    def before_track(first: int, last: int) -> Tensor:
        return read(1 - last, 1 - first).flip(-1)

    def after_track(first: int, last: int) -> Tensor:
        return read(2 * track_length - 1 - last, 2 * track_length - 1 - first).flip(-1)

    regions = [(0, track_length, read), (-border, 0, before_track), (track_length, track_length + border, after_track)]
    for row, piece in zip(inputs, batch, strict=False):
        context = (length - piece.length) // 2 if chunking.is_centred else 0
        start = piece.start - lead - context
        for region_start, region_end, read_region in regions:
            first = max(start, region_start)
            last = min(start + length, region_end)
            if first < last:
                row[:, first - start : last - start] = read_region(first, last)
        filled = min(length, track_length + border - start)
        if chunking.joining == "fades" and length // 2 < filled < length:  # A last chunk is mirrored in itself.
            row[:] = functional.pad(row[:, :filled], (0, length - filled), mode="reflect")
    return inputs
