"""Inputs that show how a model's Python code depends on the sizes and the values that it is given."""

from contextlib import suppress

import torch
from torch import Tensor

from bench_runner.backends.context import Context
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.status import DataError
from bench_runner.verify.checks.awkward_inputs import is_signal


def spread_calls(workload: Workload, count: int) -> list[Call]:
    """Returns at most that many real calls, evenly from the smallest to the largest."""
    calls = sorted(workload.calls, key=lambda call: call.size)
    places = {round(step * (len(calls) - 1) / (count - 1)) for step in range(count)}
    return [calls[place] for place in sorted(places)]


def like_example(example: Inputs, context: Context, count: int) -> list[Inputs]:
    """Returns inputs of the example's shapes: that many of the user's samples, and as many of its own values."""
    generator = torch.Generator().manual_seed(0)
    redrawn = [tuple(_redrawn(x, generator, is_mirrored=not draw % 2) for x in example) for draw in range(count)]
    samples: list[Inputs] = []
    with suppress(DataError, IndexError, RuntimeError, TypeError):  # Not every input can be taken apart into items.
        samples = context.calibration(example)
    shapes = [x.shape for x in example]
    return [batch for batch in samples if [x.shape for x in batch] == shapes][:count] + redrawn


def _redrawn(x: Tensor, generator: torch.Generator, is_mirrored: bool) -> Tensor:
    """Draws a signal's values from among its own. Mirrored, they keep their range and their mean changes sides."""
    if x.layout != torch.strided or not x.numel() or not is_signal(x):
        return x
    places = torch.randint(x.numel(), x.shape, generator=generator).to(x.device)
    drawn = torch.empty_like(x).copy_(x.flatten()[places])
    if is_mirrored and x.isfinite().all():
        return x.min() + x.max() - drawn
    return drawn
