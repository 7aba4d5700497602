"""Separates a whole track in overlapping chunks, with the arithmetic of `demucs.apply.apply_model`.

The track and its stems stay in host memory that numpy owns, so torch's allocator holds only the model
and one batch, however long the track is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy
import torch
from torch import Tensor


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


def _pieces(total: int, chunking: Chunking) -> list[_Piece]:
    length = chunking.length or total
    stride = max(1, int((1 - chunking.overlap) * length)) if chunking.length else total
    lengths = {start: min(length, total - start) for start in range(0, total, stride)}
    return [_Piece(start, own, chunking.input_for(own)) for start, own in lengths.items()]


def separate(models: Sequence[Passes], mix: Tensor) -> Tensor:
    stems = None
    for one in models:
        for lead in one.leads:
            stems = _add_pass(one.run, mix, stems, lead, one.chunking, [share / len(one.leads) for share in one.shares])
    assert stems is not None
    return stems


def _add_pass(
    run: Callable[[Tensor], Tensor],
    mix: Tensor,
    stems: Tensor | None,
    lead: int,
    chunking: Chunking,
    shares: Sequence[float],
) -> Tensor:
    """Adds one pass over `mix` (channels, time) to `stems`, which the first pass makes.

    The pass starts `lead` samples of silence before the track. `shares` weighs it, for all sources or for each.
    """
    total = lead + mix.shape[-1]
    pieces = _pieces(total, chunking)
    weights, coverage = _cross_fade(pieces, total, chunking.length or total)

    def add(output: Tensor, piece: _Piece, stems: Tensor) -> None:
        if output.shape[-1] < piece.length:
            raise ValueError(f"The model returned {output.shape[-1]} samples where {piece.length} were needed.")
        skipped = max(0, lead - piece.start)
        if skipped >= piece.length:
            return
        first = (output.shape[-1] - piece.length) // 2 if chunking.is_centred else 0
        kept = output[..., first + skipped : first + piece.length].to("cpu")
        start, end = piece.start + skipped, piece.start + piece.length
        fade = torch.from_numpy(weights[skipped : piece.length] / coverage[start:end])
        by_share = [(stems, kept, shares[0])] if len(shares) == 1 else zip(stems, kept, shares, strict=True)
        for target, values, share in by_share:
            target[..., start - lead : end - lead].addcmul_(values, fade, value=share)

    for batch in _batches(pieces, chunking.batch_size):
        outputs = run(_gather(mix, batch, lead, chunking))
        if stems is None:
            stems = host_zeros(*outputs.shape[1:-1], mix.shape[-1])
        for index, piece in enumerate(batch):
            add(outputs[index], piece, stems)
        del outputs  # before the next batch, or both would count towards the peak
    assert stems is not None
    return stems


def _cross_fade(pieces: Sequence[_Piece], total: int, length: int) -> tuple[numpy.ndarray, numpy.ndarray]:
    """A triangle over one chunk, and the sum of all chunks' triangles at each sample."""
    rising, falling = numpy.arange(1, length // 2 + 1), numpy.arange(length - length // 2, 0, -1)
    weights = numpy.concatenate([rising, falling]).astype(numpy.float32)
    coverage = numpy.zeros(total, numpy.float32)
    for piece in pieces:
        coverage[piece.start : piece.start + piece.length] += weights[: piece.length]
    return weights, coverage


def _batches(pieces: Sequence[_Piece], size: int) -> Iterator[list[_Piece]]:
    for _, group in groupby(pieces, lambda piece: piece.input_length):
        alike = list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _gather(mix: Tensor, batch: Sequence[_Piece], lead: int, chunking: Chunking) -> Tensor:
    """Each piece with its context, and silence where that lies outside the track."""
    length = batch[0].input_length
    inputs = torch.zeros(chunking.batch_size if chunking.fills_batches else len(batch), len(mix), length)
    for row, piece in zip(inputs, batch, strict=False):
        start = piece.start - lead - ((length - piece.length) // 2 if chunking.is_centred else 0)
        first, last = max(start, 0), min(start + length, mix.shape[-1])
        if first < last:
            row[:, first - start : last - start] = mix[:, first:last]
    return inputs
