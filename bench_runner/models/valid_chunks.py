"""Finds chunk sizes that a model takes, near one that it does not."""

import time
from collections.abc import Iterator

import torch

from bench_runner.experiment.chunk import Chunk
from bench_runner.models.model import Model

_SEARCH_S = 30


def _grids(sides: tuple[int, ...], hop: int | None) -> Iterator[tuple[int, int]]:
    """Steps and offsets. Strided layers want a power of two of pixels or frames, and an STFT adds one frame."""
    step = hop or 2
    while step <= max(64 * (hop or 1), 2 * max(sides)):
        yield step, 0
        yield step, -(hop or -1)
        step *= 2


def nearby_valid_chunks(model: Model, chunk: Chunk, batch_size: int, device: torch.device) -> list[int | str]:
    """Tries real forward passes, from fine grids to coarse ones. Empty if the size is not the problem."""
    tried: dict[tuple[int, ...], bool] = {}
    sides, give_up = model.sides(chunk), time.monotonic() + _SEARCH_S

    def runs(candidate: tuple[int, ...]) -> bool:
        if candidate not in tried:
            try:
                inputs = [model.make_tensor(spec, batch_size, candidate, torch.Generator()) for spec in model.inputs]
                with torch.no_grad():
                    model.module(*(x.to(device) for x in inputs))
                tried[candidate] = True
            except Exception:
                tried[candidate] = False
        return tried[candidate]

    if runs(sides):
        return []
    found: dict[int, tuple[int, ...]] = {}
    for step, offset in _grids(sides, model.audio.hop if model.audio else None):
        for above in (0, 1):
            candidate = tuple(((side - offset) // step + above) * step + offset for side in sides)
            if above not in found and min(candidate) > 0 and time.monotonic() < give_up and runs(candidate):
                found[above] = candidate
    return [Chunk(sides=candidate).spelling for candidate in sorted(found.values())]
