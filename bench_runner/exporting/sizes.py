"""Finds out, on the original model, what may be done with inputs of other sizes than the measured one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.portable.calling import Argument, in_batches
from bench_runner.portable.outputs import map_tensors
from bench_runner.verify.checks.awkward_inputs import awkward_inputs
from bench_runner.verify.checks.callables import agree, record_calls
from bench_runner.verify.checks.comparing import compare_outputs

_LOUD = 1000.0  # how much larger the values of an unlike item are


def changes_inputs(original: Callable[..., Any], inputs: Inputs) -> bool:
    copies = [x.clone() for x in inputs]
    original(*copies)
    return not all(a.shape == b.shape and torch.equal(a, b) for a, b in zip(copies, inputs, strict=True))


def keeps_state(original: Callable[..., Any], inputs: Inputs) -> bool:
    """Whether a second call gives another output than the first."""
    return not agree(original, original, inputs)


def one_more_item(arguments: Sequence[Argument], samples: Sequence[Inputs]) -> Inputs | None:
    """Returns the first sample with an item of the last one added, or None if no input has a batch axis."""
    if not any("batch" in argument.axes for argument in arguments):
        return None

    def longer(argument: Argument, first: Tensor, last: Tensor) -> Tensor:
        if "batch" not in argument.axes:
            return first
        axis = argument.axes.index("batch")
        return torch.cat([first, last.narrow(axis, 0, 1)], axis)

    return tuple(map(longer, arguments, samples[0], samples[-1]))


def half_a_chunk(arguments: Sequence[Argument], inputs: Inputs) -> Inputs | None:
    """Returns the inputs with each chunk axis halved, or None if they have none."""
    if not any("chunk" in argument.axes for argument in arguments):
        return None

    def shorter(argument: Argument, x: Tensor) -> Tensor:
        axes = zip(argument.axes, x.shape, strict=True)
        ends = [(size + 1) // 2 if axis == "chunk" else size for axis, size in axes]
        return x[tuple(map(slice, ends))].clone()

    return tuple(map(shorter, arguments, inputs))


def splits_batches(original: Callable[..., Any], arguments: Sequence[Argument], samples: Sequence[Inputs]) -> bool:
    """Whether a batch may be cut and padded. It may not if its items affect each other, or an output has no batch axis.

    Like items can hide that, so a batch must also give the same beside an item that is unlike them.
    """
    try:
        inputs = one_more_item(arguments, samples)
        if not (inputs and agree(original, lambda *tensors: in_batches(original, arguments, tensors), inputs)):
            return False
        alone = original(*(x.clone() for x in samples[0]))
    except Exception:
        return False
    batched = next(argument for argument in arguments if "batch" in argument.axes)
    size = batched.sizes("batch", batched.measured)[0]
    for unlike in awkward_inputs(samples[-1], _LOUD).values():
        try:
            beside = original(*one_more_item(arguments, [samples[0], unlike]) or ())
        except Exception:  # It does not take that item.
            continue
        if not agree(partial(map_tensors, lambda x: x[:size], beside), partial(map_tensors, Tensor.clone, alone), ()):
            return False
    return True


def takes(original: Callable[..., Any], inputs: Inputs) -> bool:
    """Whether the model runs on these inputs, and gives numbers."""
    try:
        record = record_calls(original, [inputs])
        compare_outputs(record, record, "generic")  # which refuses NaN
    except Exception:
        return False
    return True
