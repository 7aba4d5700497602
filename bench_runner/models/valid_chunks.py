"""Finds chunk sizes that a model takes, near one that it does not."""

import time
from collections.abc import Iterator

import torch

from bench_runner.config.chunk import Chunk
from bench_runner.models.model import Model

_SEARCH_S = 120
Sizes = tuple[int, ...]  # of a chunk's dimensions


def nearby_valid_chunks(model: Model, chunk: Chunk, batch_size: int, device: torch.device) -> list[int | str]:
    """The nearest smaller and larger chunk sizes at which a forward pass runs. Empty if the size is not the problem."""
    sizes = model.sides(chunk)
    deadline = time.monotonic() + _SEARCH_S
    hop = model.audio.hop if model.audio else None
    tried: dict[Sizes, bool] = {}

    def runs(candidate: Sizes) -> bool:
        if candidate not in tried:
            tried[candidate] = _forward_runs(model, candidate, batch_size, device)
        return tried[candidate]

    if model.example or runs(sizes):
        return []
    chunks = []
    for is_above in (False, True):
        nearest = None
        for candidates in _candidates(sizes, hop, is_above):
            valid = next((sides for sides in candidates if time.monotonic() < deadline and runs(sides)), None)
            if nearest and not valid:
                break
            nearest = valid
        if nearest:
            chunks.append(Chunk(sides=nearest).spelling)
    return chunks


def _forward_runs(model: Model, sizes: Sizes, batch_size: int, device: torch.device) -> bool:
    try:
        inputs = [model.make_tensor(spec, batch_size, sizes, torch.Generator()) for spec in model.inputs]
        with torch.no_grad():
            model.module(*(x.to(device) for x in inputs))
    except Exception:
        return False
    return True


def _candidates(sizes: Sizes, hop: int | None, is_above: bool) -> Iterator[list[Sizes]]:
    """Yields the next sizes above or below `sizes`, on ever finer grids.

    Strides want a power of two of pixels or frames, and an STFT adds a frame.
    """
    unit = hop or 1
    offsets = (-hop, 0) if hop else (0, 1)
    step = unit * 2 ** max(5, (max(sizes) // unit).bit_length() - 1)
    while step >= max(unit, 2):
        on_grid = [tuple(_next_on_grid(size, step, offset, is_above) for size in sizes) for offset in offsets]
        yield [candidate for candidate in on_grid if min(candidate) > 1]
        step //= 2


def _next_on_grid(size: int, step: int, offset: int, is_above: bool) -> int:
    at_or_below = (size - offset) // step * step + offset
    if is_above:
        return at_or_below + step
    return at_or_below
