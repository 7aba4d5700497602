"""Finds out, on the original model, what may be done with inputs of other sizes than the measured one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable.calling import Argument, in_batches
from bench_runner.portable.outputs import map_tensors
from bench_runner.verify.checks.awkward_inputs import awkward_inputs
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

Inputs = tuple[Tensor, ...]
_ROUNDING, _LOUD = 1e-3, 1000.0


def agree(first: Callable[..., Any], second: Callable[..., Any], inputs: Inputs) -> bool:
    records = RecordedOutputs(), RecordedOutputs()
    for forward, record in zip((first, second), records, strict=True):
        torch.manual_seed(0)
        record.add_output(forward(*(x.clone() for x in inputs)), None)
    return are_close(*records)


def are_close(first: RecordedOutputs, second: RecordedOutputs) -> bool:
    return all(one["error"] <= _ROUNDING for one in compare_outputs(first, second, "generic")["findings"].values())


def changes_inputs(original: Callable[..., Any], inputs: Inputs) -> bool:
    original(*(copies := [x.clone() for x in inputs]))
    return not all(a.shape == b.shape and torch.equal(a, b) for a, b in zip(copies, inputs, strict=True))


def keeps_state(original: Callable[..., Any], inputs: Inputs) -> bool:
    return not agree(original, original, inputs)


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
    """Not if the items of a batch affect each other, or an output has no axis for them in front.

    Like items can hide that, so a batch must also give the same beside an item that is unlike them.
    """
    try:
        inputs = one_more_item(arguments, samples)
        if not (inputs and agree(original, lambda *own: in_batches(original, arguments, own), inputs)):
            return False
        alone = original(*(x.clone() for x in samples[0]))
    except Exception:
        return False
    size = next(one.sizes("batch", one.measured)[0] for one in arguments if "batch" in one.axes)
    for stranger in awkward_inputs(samples[-1], _LOUD).values():
        try:
            beside = original(*one_more_item(arguments, [samples[0], stranger]) or ())
        except Exception:  # It does not take that item.
            continue
        if not agree(partial(map_tensors, lambda x: x[:size], beside), partial(map_tensors, Tensor.clone, alone), ()):
            return False
    return True


def takes(original: Callable[..., Any], inputs: Inputs | None) -> bool:
    with suppress(Exception):
        if inputs:
            record = RecordedOutputs()
            record.add_output(original(*(x.clone() for x in inputs)), None)
            return bool(compare_outputs(record, record, "generic"))  # which refuses NaN
    return False
