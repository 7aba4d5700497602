"""Splits a padded batch into groups of like length, and computes each without most of its padding.

This module imports no torch, and works on tensors and on NumPy arrays.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy

from bench_runner.status import NotFast

Array = Any  # a tensor or a NumPy array
Group = tuple[list[int], int]  # rows of a batch, and the length of the longest


@dataclass(frozen=True)
class Splitter:
    """Says where a model's inputs and outputs have their items and positions, and how to group a batch."""

    mask: int  # the input that marks the padding, as [items, positions]
    real: int  # its value at a position that is no padding
    # For each tensor, how many of the mask's two axes it starts with.
    input_axes: Sequence[int]
    output_axes: Sequence[int]
    call_cost: int  # what a further call costs, in positions
    most_items: int | None = None  # in a group

    def groups(self, inputs: Sequence[Array]) -> list[Group]:
        mask = inputs[self.mask]
        for x, axes in zip(inputs, self.input_axes, strict=True):
            if mask.ndim != 2 or 0 in mask.shape or x.shape[:axes] != mask.shape[:axes]:
                raise NotFast("The inputs do not have the items and positions of their mask")
        is_real = (mask if isinstance(mask, numpy.ndarray) else mask.cpu().numpy()) == self.real
        # Only padding at the end is cut, so no position changes its number. A row of nothing but padding stays whole.
        lengths = (is_real.shape[1] - is_real[:, ::-1].argmax(1)).tolist()
        rows = sorted(range(len(lengths)), key=lengths.__getitem__)
        step = self.most_items or len(rows)
        groups = []
        start = 0
        for end in _cheapest_ends(Counter(lengths), self.call_cost):
            for first in range(start, end, step):
                members = rows[first : min(first + step, end)]
                groups.append((members, lengths[members[-1]]))
            start = end
        return groups

    def cut(self, inputs: Sequence[Array], group: Group) -> list[Array]:
        """Returns the inputs of one group."""
        rows, length = group
        pieces = []
        for x, axes in zip(inputs, self.input_axes, strict=True):
            if axes == 2:
                x = x[:, :length]
            pieces.append(x[rows] if axes else x)
        return pieces

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a forward pass that calls `forward` for each group. What is cut off is zero in its outputs."""

        def in_groups(*inputs: Array) -> Any:
            groups = self.groups(inputs)
            batch_shape = tuple(inputs[self.mask].shape)
            if len(groups) == 1 and groups[0][1] == batch_shape[1]:
                return forward(*inputs)
            joined: list[Array] = []
            for rows, length in groups:
                output = forward(*self.cut(inputs, (rows, length)))
                pieces = list(zip(arrays_in(output), self.output_axes, strict=True))
                joined = joined or [_zeros(x, batch_shape[:axes] + tuple(x.shape[axes:])) for x, axes in pieces]
                for whole, (x, axes) in zip(joined, pieces, strict=True):
                    whole[(rows, slice(length))[:axes]] = x
            return _with_arrays(output, iter(joined))

        return in_groups


def _cheapest_ends(items_by_length: Counter[int], call_cost: int) -> list[int]:
    """Returns where each group ends among the items in order of length, so that all groups together cost the least."""
    lengths = sorted(items_by_length)
    ends = [0, *accumulate(items_by_length[length] for length in lengths)]
    best: list[tuple[int, int]] = [(0, 0)]  # for the items up to each end: their cost, and their last group's start
    for last, length in enumerate(lengths, 1):
        costs = ((best[start][0] + call_cost + (ends[last] - ends[start]) * length, start) for start in range(last))
        best.append(min(costs))
    chosen = []
    last = len(lengths)
    while last:
        chosen.append(ends[last])
        _, last = best[last]
    return chosen[::-1]


def arrays_in(output: Any) -> Iterator[Array]:
    """Yields the tensors or arrays in an output's dicts, lists and tuples."""
    if isinstance(output, dict | list | tuple):
        for member in output.values() if isinstance(output, dict) else output:
            yield from arrays_in(member)
    elif hasattr(output, "shape"):
        yield output


def _with_arrays(output: Any, arrays: Iterator[Array]) -> Any:
    """Returns the output with the next of `arrays` in the place of each of its own."""
    if isinstance(output, dict):
        changed = copy.copy(output)
        for key, member in output.items():
            changed[key] = _with_arrays(member, arrays)
        return changed
    if isinstance(output, list | tuple):
        return getattr(output, "_make", type(output))([_with_arrays(member, arrays) for member in output])
    if hasattr(output, "shape"):
        return next(arrays)
    return output


def _zeros(like: Array, shape: tuple[int, ...]) -> Array:
    if isinstance(like, numpy.ndarray):
        return numpy.zeros(shape, like.dtype)
    return like.new_zeros(shape)
