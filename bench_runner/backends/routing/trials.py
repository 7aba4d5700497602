"""Calls a model at sizes that it may not take, and compares what two forms of it give."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench_runner.backends.program import Forward
from bench_runner.backends.workload import Call
from bench_runner.models.state import random_state_kept, seed_everything
from bench_runner.verify.checks.callables import record_calls
from bench_runner.verify.checks.difference import Difference
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

aten = torch.ops.aten
_TIES = 0.05  # the share of labels that may differ. A call that repeats its values is full of exact ties.


class IndicesChecked(TorchDispatchMode):
    """Raises for an index beyond its table, as a position in too long a text is. On a GPU it would end the process."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lookups = []
        if function is aten.embedding.default:
            lookups = [(args[1], len(args[0]))]
        elif function in (aten.gather.default, aten.index_select.default) and args[0].dim():
            lookups = [(args[2], args[0].shape[args[1]])]
        elif function is aten.index.Tensor and all(x is None or x.dtype != torch.bool for x in args[1]):
            lookups = list(zip(args[1], args[0].shape, strict=False))
        for index, size in lookups:
            if index is not None and index.numel() and int(index.max()) >= size:
                raise IndexError(f"An index is out of range for a size of {size}.")
        return function(*args, **kwargs or {})


def outputs_of(forward: Forward, call: Call) -> RecordedOutputs:
    """Returns what `forward` gives for the call, always from the same seed."""
    with random_state_kept(), torch.no_grad():
        seed_everything(0)
        return record_calls(forward, [call.tensors])


def outputs_if_taken(forward: Forward, call: Call) -> RecordedOutputs | None:
    """Returns the same, or None if `forward` raises or gives NaN."""
    try:
        outputs = outputs_of(forward, call)
    except Exception:
        return None
    if outputs.has_nan():
        return None
    return outputs


def error_between(actual: RecordedOutputs, expected: RecordedOutputs, usual: RecordedOutputs | None = None) -> float:
    """Returns the largest relative error of an output.

    An output that is fainter than in `usual` is judged as if it had that size, or its rounding would seem large.
    """
    if len(actual.outputs) != len(expected.outputs):
        return math.inf
    errors = [0.0]
    for values, (name, expected_values) in zip(actual.outputs.values(), expected.outputs.items(), strict=True):
        difference = Difference.of(values, expected_values)
        if difference.is_discrete and difference.error <= _TIES:
            continue
        if usual and name in usual.outputs:
            level = Difference.of(usual.outputs[name], usual.outputs[name])
            difference.energy = max(difference.energy, level.energy * difference.count / max(level.count, 1))
        errors.append(difference.error)
    return max(errors)
