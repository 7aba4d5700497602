"""Finds the padding in a call's inputs. Until `summary`, nothing here waits for a device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench_runner.profiling.findings.observed import Padding

_SHORTEST_ROW = 8
_MOST_ELEMENTS = 2**24
_LEAST_FRACTION = 0.1
_TOKEN_TYPES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class RowLengths:
    """One reading of a batch as rows that are padded along a dimension."""

    lengths: Tensor  # of each row, without its padding
    padded_length: int
    dim: int
    is_marked: bool


def readings(inputs: list[tuple[str, Tensor]]) -> dict[str, RowLengths]:
    """Returns each way to read the inputs as padded rows. A named mask is believed, and the others are guesses."""
    inputs = [(name, tensor.detach()) for name, tensor in inputs if 0 < tensor.numel() <= _MOST_ELEMENTS]
    found: dict[str, RowLengths] = {}
    for name, tensor in inputs:
        if tensor.dim() != 2 or tensor.shape[1] < _SHORTEST_ROW:
            continue
        if name.endswith("attention_mask") and not tensor.is_floating_point():
            return {"mask": RowLengths(tensor.ne(0).sum(1), tensor.shape[1], dim=1, is_marked=True)}
        is_causal = tensor.shape[0] == tensor.shape[1] and "padding" not in name
        if not is_causal and ("mask" in name or tensor.dtype is torch.bool):
            found.setdefault("mask", RowLengths(_masked_lengths(tensor), tensor.shape[1], dim=1, is_marked=True))
    if not inputs:
        return found
    first = inputs[0][1]
    is_tokens = first.dim() == 2 and first.dtype in _TOKEN_TYPES
    if is_tokens or (first.dim() in (2, 3) and first.is_floating_point()):
        for dim in (1, 0):
            if first.shape[dim] >= _SHORTEST_ROW:
                lengths = _filled_lengths(first.movedim(dim, 1))
                found[f"rows {dim}"] = RowLengths(lengths, first.shape[dim], dim=dim, is_marked=is_tokens)
    return found


def _masked_lengths(mask: Tensor) -> Tensor:
    """Masks mark either the padding or the rest, so the value that all rows begin or end with stands for the rest."""
    is_padded_at_end = (mask[:, 0] == mask[0, 0]).all()
    real_value = torch.where(is_padded_at_end, mask[:, :1], mask[:, -1:])
    changes = (mask[:, 1:] != mask[:, :-1]).sum(1)
    return torch.where(changes.le(1).all(), (mask == real_value).sum(1), mask.shape[1])


def _filled_lengths(rows: Tensor) -> Tensor:
    """Returns the lengths without the zeros, or the commonest last token, at the end of each row."""
    if rows.dim() == 3:
        is_real = rows.ne(0).any(2)
    elif rows.is_floating_point():
        is_real = rows.ne(0)
    else:
        is_real = rows.ne(rows[:, -1].mode().values)
    positions = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    lengths = torch.where(is_real, positions, 0).amax(1)
    # A row of nothing else is a constant input.
    return torch.where(lengths == 0, rows.shape[1], lengths)


class PaddingLog:
    """The padding of a sample of a site's calls."""

    def __init__(self) -> None:
        self._samples: dict[str, list[tuple[RowLengths, int]]] = {}

    def add(self, inputs: list[tuple[str, Tensor]], calls: int) -> None:
        """Notes one call's inputs, which stand for this number of calls."""
        for key, reading in readings(inputs).items():
            self._samples.setdefault(key, []).append((reading, calls))

    def summary(self) -> Padding | None:
        found = [_summarise(list(samples)) for samples in list(self._samples.values())]
        padded = [padding for padding in found if padding.fraction >= _LEAST_FRACTION]
        return max(padded, key=lambda padding: padding.fraction, default=None)


def _summarise(samples: list[tuple[RowLengths, int]]) -> Padding:
    rows = sum(calls * len(reading.lengths) for reading, calls in samples)
    positions = sum(calls * len(reading.lengths) * reading.padded_length for reading, calls in samples)
    real = sum(calls * int(reading.lengths.sum()) for reading, calls in samples)
    return Padding(
        fraction=1 - real / positions,
        length=round(positions / rows),
        is_fixed=len({reading.padded_length for reading, _ in samples}) == 1,
        is_marked=samples[0][0].is_marked,
    )


def without_padding(tensor: Tensor, reading: RowLengths, length: int) -> Tensor:
    """Returns an input as it would be if every row had this length, with the longest row's values."""
    rows = len(reading.lengths)
    longest = reading.lengths.argmax().expand(rows)
    padded_length = reading.padded_length
    if tensor.shape == reading.lengths.shape and torch.equal(tensor.long(), reading.lengths):
        return torch.full_like(tensor, length)
    for dim in (reading.dim, 1):  # A mask has its rows first, also where the data do not.
        if tensor.dim() >= 2 and tensor.shape[dim] == padded_length and tensor.shape[1 - dim] == rows:
            return tensor.index_select(1 - dim, longest).narrow(dim, 0, length).contiguous()
    if tensor.shape[-2:] == (padded_length, padded_length):
        return tensor[..., :length, :length].contiguous()
    if tensor.dim() >= 2 and tensor.shape[-1] == padded_length:
        return tensor[..., :length].contiguous()
    return tensor
