"""Separates a whole track in overlapping chunks, with the arithmetic of `demucs.apply.apply_model`.

The track and its stems stay in host memory that numpy owns, so torch's allocator holds only the model
and one batch, however long the track is.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy
import torch
from torch import Tensor

from .streams import Sliding

Reader = Callable[[int, int], Tensor]  # from a start and an end to the track between them, as (channels, time)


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

    @property
    def stride(self) -> int | None:
        return self.length and max(1, int((1 - self.overlap) * self.length))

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
    start: int  # within its pass
    length: int
    input_length: int


def _pieces(total: int, chunking: Chunking) -> Iterator[_Piece]:
    length = chunking.length or total
    for start in range(0, total, chunking.stride or total):
        yield _Piece(start, own := min(length, total - start), chunking.input_for(own))


def batches(total: int, chunking: Chunking) -> Iterator[list[_Piece]]:
    for _, alike in groupby(_pieces(total, chunking), lambda piece: piece.input_length):
        while batch := list(islice(alike, chunking.batch_size)):
            yield batch


def separate(models: Sequence[Passes], mix: Tensor, on_batch: Callable[[float], None] = lambda share: None) -> Tensor:
    """`on_batch` is told the share of the track that is done."""
    length = mix.shape[-1]
    stems = _Stems(length)
    for done, _ in _in_step(models, lambda start, end: mix[:, start:end], length, stems):
        on_batch(done / length)
    return stems.take(length)


def stream(models: Sequence[Passes], blocks: Iterable[Tensor], length: int) -> Iterator[Tensor]:
    """The same stems, in blocks. It holds no more of the track or of them than about one batch covers."""
    mix, stems, given = Sliding(blocks), _Stems(0), 0
    for done, needed in _in_step(models, mix.read, length, stems):
        mix.forget(needed)
        if done > given:
            yield stems.take(given := done)


class _Stems:
    """From the first sample that has not been taken."""

    def __init__(self, length: int) -> None:
        """With no `length` it grows as it is needed."""
        self._held: Tensor | None = None
        self._start, self._length = 0, length

    def span(self, shape: Sequence[int], start: int, end: int) -> Tensor:
        if self._held is None or self._start + self._held.shape[-1] < end:
            before, self._held = self._held, host_zeros(*shape, self._length or 2 * (end - self._start))
            if before is not None:
                self._held[..., : before.shape[-1]] = before
        return self._held[..., start - self._start : end - self._start]

    def take(self, end: int) -> Tensor:
        assert self._held is not None
        taken, self._held = self._held[..., : end - self._start], self._held[..., end - self._start :]
        self._start = end
        return taken


def _in_step(models: Sequence[Passes], read: Reader, length: int, stems: _Stems) -> Iterator[tuple[int, int]]:
    """Goes on with the pass that is furthest behind. Yields how far all are, and where they still read from."""
    passes = [_add_pass(one, lead, read, length, stems) for one in models for lead in one.leads]
    reached = [(0, 0)] * len(passes)
    while (behind := min(reached))[0] < length:
        place = reached.index(behind)
        reached[place] = next(passes[place])
        yield min(reached)[0], min(needed for _, needed in reached)


def _add_pass(one: Passes, lead: int, read: Reader, length: int, stems: _Stems) -> Iterator[tuple[int, int]]:
    """Adds one pass to `stems`, a batch at a time. It starts `lead` samples of silence before the track."""
    chunking, total = one.chunking, lead + length
    shares = [share / len(one.leads) for share in one.shares]
    chunk, stride = chunking.length or total, chunking.stride or total
    rising, falling = numpy.arange(1, chunk // 2 + 1), numpy.arange(chunk - chunk // 2, 0, -1)
    weights = numpy.concatenate([rising, falling]).astype(numpy.float32)

    def add(output: Tensor, piece: _Piece) -> None:
        if output.shape[-1] < piece.length:
            raise ValueError(f"The model returned {output.shape[-1]} samples where {piece.length} were needed.")
        skipped = max(0, lead - piece.start)
        if skipped >= piece.length:
            return
        first = (output.shape[-1] - piece.length) // 2 if chunking.is_centred else 0
        kept = output[..., first + skipped : first + piece.length].to("cpu")
        target = stems.span(output.shape[:-1], piece.start + skipped - lead, piece.start + piece.length - lead)
        fade = torch.from_numpy(_cross_fade(piece, weights, stride)[skipped:])
        by_share = [(target, kept, shares[0])] if len(shares) == 1 else zip(target, kept, shares, strict=True)
        for own, values, share in by_share:
            own.addcmul_(values, fade, value=share)

    for batch in batches(total, chunking):
        outputs = one.run(_gather(read, length, batch, lead, chunking))
        for index, piece in enumerate(batch):
            add(outputs[index], piece)
        del outputs  # before the next batch, or both would count towards the peak
        following = batch[-1].start + stride - lead
        yield min(max(0, following), length), following - chunking.input_for(chunk)


def _cross_fade(piece: _Piece, weights: numpy.ndarray, stride: int) -> numpy.ndarray:
    """A chunk's triangle, over the sum of all chunks' triangles there."""
    coverage = numpy.zeros(piece.length, numpy.float32)
    for offset in range(-min(piece.start, (len(weights) - 1) // stride * stride), piece.length, stride):
        start, end = max(0, offset), min(piece.length, offset + len(weights))
        coverage[start:end] += weights[start - offset : end - offset]
    return weights[: piece.length] / coverage


def _gather(read: Reader, track_length: int, batch: Sequence[_Piece], lead: int, chunking: Chunking) -> Tensor:
    """Each piece with its context, and silence where that lies outside the track."""
    length, channels = batch[0].input_length, len(read(0, 0))
    inputs = torch.zeros(chunking.batch_size if chunking.fills_batches else len(batch), channels, length)
    for row, piece in zip(inputs, batch, strict=False):
        start = piece.start - lead - ((length - piece.length) // 2 if chunking.is_centred else 0)
        first, last = max(start, 0), min(start + length, track_length)
        if first < last:
            row[:, first - start : last - start] = read(first, last)
    return inputs
