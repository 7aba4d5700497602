"""Finds out how a model's padded batches can be split by length."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bench_runner.backends.routing.trials import error_between, outputs_of
from bench_runner.backends.workload import Call, Workload
from bench_runner.models.state import state_kept
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.by_length import Splitter, arrays_in
from bench_runner.status import Unsupported

# A call reads all the weights and starts every kernel, which takes about as long as this many positions do.
_CALL_COST = {"cpu": 24, "cuda": 2048}
_CHANGED = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}  # the error that is more than rounding
_TRIAL_ITEMS = 3


def splitter_for(module: nn.Module, workload: Workload, device_type: str) -> Splitter:
    """Returns how to split the workload's batches. Raises Unsupported if that would change a result."""
    mask, real = find_mask(workload)
    input_axes = [
        min(_shared_axes(call.tensors[index], call.tensors[mask]) for call in workload.calls)
        for index in range(len(workload.example.tensors))
    ]
    splitter = Splitter(mask, real, input_axes, output_axes=(), call_cost=0)
    padded = _padded_call(splitter, workload)
    with state_kept(module), torch.no_grad():
        splitter = replace(splitter, output_axes=_output_axes(module, splitter, padded))
        expected = outputs_of(module, padded)
        actual = outputs_of(splitter.around(module), padded)
    limit = max(_CHANGED.get(x.dtype, 0) for x in (torch.empty(0), *module.parameters()))
    if error_between(actual, expected) > limit:
        raise Unsupported(
            "optimize.by_length changes this model's results: its padding affects them, or it returns values for "
            "padded positions. It suits a model that pools over its mask, or returns zeros there."
        )
    return replace(splitter, call_cost=_CALL_COST[device_type])


def split(splitter: Splitter, workload: Workload) -> Workload:
    """Returns the calls that the model gets once each batch is split."""
    calls = [
        replace(call, tensors=tuple(splitter.cut(call.tensors, group)))
        for call in workload.calls
        for group in splitter.groups(call.tensors)
    ]
    return Workload(calls)


def find_mask(workload: Workload) -> tuple[int, int]:
    """Returns which input marks padding at the end of its rows, and its value at the real positions."""
    for real in (1, 0):  # Token types start with zeros too, so a mask of ones goes first.
        for index in range(len(workload.example.tensors)):
            masks = [call.tensors[index] for call in workload.calls]
            if all(_is_mask(mask, real) for mask in masks) and any((mask != real).any() for mask in masks):
                return index, real
    raise Unsupported(
        "optimize.by_length needs batches that are padded at their end, and a mask of [items, positions] that shows it."
    )


def _is_mask(x: Tensor, real: int) -> bool:
    if x.dim() != 2 or not x.numel() or x.dtype == torch.bfloat16:
        return False
    return bool(((x == 0) | (x == 1)).all() and (x[:, 0] == real).all())


def _shared_axes(x: Tensor, mask: Tensor) -> int:
    """Returns how many of the mask's two axes the tensor starts with."""
    return max(axes for axes in range(3) if x.shape[:axes] == mask.shape[:axes])


def _padded_call(splitter: Splitter, workload: Workload) -> Call:
    """Returns a few rows of a real batch, the shortest and the longest among them."""
    for call in sorted(workload.calls, key=lambda call: call.size):
        groups = splitter.groups(call.tensors)
        positions = call.tensors[splitter.mask].shape[1]
        _, shortest = groups[0]
        if shortest < positions:
            rows = [members[0] for members, _ in groups]
            rows = [*rows[:-1][: _TRIAL_ITEMS - 1], rows[-1]]
            return replace(call, tensors=tuple(splitter.cut(call.tensors, (rows, positions))))
    raise Unsupported("optimize.by_length finds no padding at the end of a row.")


def _output_axes(module: nn.Module, splitter: Splitter, padded: Call) -> list[int]:
    """Returns for each output whether it has one value for each item (1), or for each position (2)."""
    _, shortest = splitter.groups(padded.tensors)[0]
    shorter = splitter.cut(padded.tensors, ([0] * (_TRIAL_ITEMS + 1), shortest))
    masks = [padded.tensors[splitter.mask], shorter[splitter.mask]]
    outputs = [module(*padded.cloned().tensors), module(*shorter)]
    arrays = [list(arrays_in(output)) for output in outputs]
    if len({*map(len, arrays), len(tensors_within(outputs[0]))}) > 1:
        raise Unsupported("optimize.by_length joins only outputs that are tensors in dicts, lists and tuples.")
    output_axes = []
    for first, second in zip(*arrays, strict=True):
        axes = min(map(_shared_axes, (first, second), masks))
        if not axes or first.shape[axes:] != second.shape[axes:]:
            raise Unsupported(
                f"optimize.by_length cannot join an output of the shape {list(first.shape)}, which has neither one "
                "value for each item nor one for each position."
            )
        output_axes.append(axes)
    return output_axes
