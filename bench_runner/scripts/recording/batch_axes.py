"""Finds the axis along which a call's items lie. It is not the first in an RNN, and a graph has none."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bench_runner.models.sources.script.calls import Tensors, batch_of, items_in
from bench_runner.portable.arguments import tensors_within
from bench_runner.scripts.recording.first_call import are_close

Axes = list[int | None]
_AXES_TRIED = 2


def find_batch_axes(
    run: Callable[[Tensors], Any], call: Tensors, output: Any, calls: Sequence[Tensors], tolerance: float | None
) -> Axes | None:
    """Returns each tensor's batch axis, or None if no axis holds items that are computed independently.

    `output` is what `run` gave for `call`. With no tolerance, as for a random module, only shapes are compared.
    """
    for axes in _candidates([call, *calls]):
        count = items_in(call, axes)
        if not count:
            continue
        indices = [count - 1, 0] if count != 2 else [1, 0, 1]
        try:
            other_output = run(batch_of([(call, index) for index in indices], axes))
        except Exception:
            continue
        outputs = tensors_within(output)
        pairs = list(zip(outputs, tensors_within(other_output), strict=False))
        if any(_has_items(whole, part, count, indices, tolerance) for whole, part in pairs):
            return axes
        is_loss_alone = all(x.numel() == 1 and not x.dim() for x in outputs)
        if is_loss_alone and not any(axes):
            return axes
    return None


def _candidates(calls: Sequence[Tensors]) -> Iterator[Axes]:
    """Yields the first axes of the leading tensor in turn, each with the axes of the others that go with it."""
    first = calls[0]
    leading = next((place for place, x in enumerate(first) if x.dim()), None)
    if leading is None:
        return
    for axis in range(min(_AXES_TRIED, first[leading].dim())):
        sizes = [call[leading].shape[axis] for call in calls]
        axes: Axes = []
        for place, x in enumerate(first):
            tried = [other for other in dict.fromkeys([axis, 0, 1]) if other < x.dim()]
            matching = (other for other in tried if [call[place].shape[other] for call in calls] == sizes)
            axes.append(next(matching, None))
        yield axes
        only_leading: Axes = [axis if place == leading else None for place in range(len(first))]
        if only_leading != axes:  # A square mask may have the batch's size by chance.
            yield only_leading


def _has_items(whole: Tensor, part: Tensor, count: int, indices: list[int], tolerance: float | None) -> bool:
    """Returns whether `part` holds these items of `whole`, on an axis that may also hold positions."""
    if whole.dim() != part.dim() or whole.layout != torch.strided:
        return False
    for axis, size in enumerate(whole.shape):
        if not size or size % count or part.shape[axis] * count != size * len(indices):
            continue
        chosen = torch.tensor(indices, device=whole.device)
        batch_first = whole.unflatten(axis, (count, -1)).index_select(axis, chosen)
        batch_last = whole.unflatten(axis, (-1, count)).index_select(axis + 1, chosen)
        for expected in (batch_first.flatten(axis, axis + 1), batch_last.flatten(axis, axis + 1)):
            if expected.shape == part.shape and (tolerance is None or are_close(expected, part, tolerance)):
                return True
    return False
