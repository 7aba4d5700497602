"""Finds out, on the original model, what may be done with inputs of other sizes than the measured one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.checking.transcript import Transcript, compare_transcripts
from bench_runner.portable.calling import Argument, in_batches

Inputs = tuple[Tensor, ...]
_ROUNDING = 1e-3


def _agree(first: Callable[..., Any], second: Callable[..., Any], inputs: Inputs) -> bool:
    records = Transcript(), Transcript()
    for forward, record in zip((first, second), records, strict=True):
        torch.manual_seed(0)
        record.add_output(forward(*(x.clone() for x in inputs)), None)
    return all(one["error"] <= _ROUNDING for one in compare_transcripts(*records, "generic")["findings"].values())


def keeps_state(original: Callable[..., Any], inputs: Inputs) -> bool:
    return not _agree(original, original, inputs)


def one_more_item(arguments: Sequence[Argument], samples: Sequence[Inputs]) -> Inputs | None:
    def longer(one: Argument, first: Tensor, last: Tensor) -> Tensor:
        if "batch" not in one.axes:
            return first
        return torch.cat([first, last.narrow(axis := one.axes.index("batch"), 0, 1)], axis)

    has_batch = any("batch" in one.axes for one in arguments)
    return tuple(map(longer, arguments, samples[0], samples[-1])) if has_batch else None


def half_a_chunk(arguments: Sequence[Argument], inputs: Inputs) -> Inputs | None:
    def shorter(one: Argument, x: Tensor) -> Tensor:
        ends = [-(-size // 2) if axis == "chunk" else size for axis, size in zip(one.axes, x.shape, strict=True)]
        return x[tuple(map(slice, ends))].clone()

    return tuple(map(shorter, arguments, inputs)) if any("chunk" in one.axes for one in arguments) else None


def splits_batches(original: Callable[..., Any], arguments: Sequence[Argument], samples: Sequence[Inputs]) -> bool:
    """Not if the items of a batch affect each other, or an output has no axis for them in front."""
    with suppress(Exception):
        if inputs := one_more_item(arguments, samples):
            return _agree(original, lambda *own: in_batches(original, arguments, own), inputs)
    return False


def takes(original: Callable[..., Any], inputs: Inputs | None) -> bool:
    with suppress(Exception):
        if inputs:
            record = Transcript()
            record.add_output(original(*(x.clone() for x in inputs)), None)
            return bool(compare_transcripts(record, record, "generic"))  # which refuses NaN
    return False
