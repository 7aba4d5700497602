"""Finds chunk sizes that a model takes, near one that it does not."""

import time
from collections.abc import Iterator

import torch

from bench_runner.config.chunk import Chunk
from bench_runner.models.model import Model

_SEARCH_S = 120


def _candidates(sides: tuple[int, ...], hop: int | None, is_above: bool) -> Iterator[list[tuple[int, ...]]]:
    """The next sizes on ever finer grids. Strides want a power of two of pixels or frames, and an STFT adds a frame."""
    unit = hop or 1
    step = unit * 2 ** max(5, (max(sides) // unit).bit_length() - 1)
    while step >= max(unit, 2):
        on_grid = [
            tuple(((side - offset) // step + is_above) * step + offset for side in sides)
            for offset in ((-hop, 0) if hop else (0, 1))
        ]
        yield [candidate for candidate in on_grid if min(candidate) > 1]
        step //= 2


def nearby_valid_chunks(model: Model, chunk: Chunk, batch_size: int, device: torch.device) -> list[int | str]:
    """Tries real forward passes. Empty if the size is not the problem."""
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

    if model.example or runs(sides):
        return []
    found = []
    for is_above in (False, True):
        nearest = None
        for candidates in _candidates(sides, model.audio.hop if model.audio else None, is_above):
            valid = next((c for c in candidates if time.monotonic() < give_up and runs(c)), None)
            if nearest and not valid:
                break
            nearest = valid
        found += [Chunk(sides=nearest).spelling] if nearest else []
    return found
