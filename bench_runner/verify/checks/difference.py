"""How far one value lies from another. Errors are relative and in float64, so tiny outputs are no excuse."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_BLOCK = 2**22  # elements converted at a time, so that a long track needs no float64 copy
# Models mask with -1e4, -1e9 or their type's least number. Counted as numbers, those would drown out all the others.
_MASKED, _ORDINARY = -9e3, 1e3


@dataclass
class Difference:
    """Numbers are judged by the norm of their difference, and indices, labels and masks by the share that differ."""

    is_discrete: bool = False
    obstacle: str | None = None  # why the two cannot be subtracted
    count: int = 0
    unequal: int = 0
    squares: float = 0.0
    energy: float = 0.0  # of the reference
    absolute: float = 0.0
    largest: float = 0.0
    low: float = math.inf  # the range of our values
    high: float = -math.inf

    @classmethod
    def of(cls, ours: Sequence[Tensor], reference: Sequence[Tensor]) -> Self:
        difference = cls(not any(x.is_floating_point() or x.is_complex() for x in reference))
        for pair in zip(ours, reference, strict=True):
            difference._add(*pair)
        return difference

    def __add__(self, other: "Difference") -> "Difference":
        """Of both as one vector of numbers."""
        sums = {name: getattr(self, name) + getattr(other, name) for name in ("count", "squares", "energy", "absolute")}
        ends: dict[str, Any] = {
            "largest": max(self.largest, other.largest),
            "low": min(self.low, other.low),
            "high": max(self.high, other.high),
        }
        return Difference(obstacle=self.obstacle or other.obstacle, **sums, **ends)

    @property
    def error(self) -> float:
        if self.obstacle:
            return math.inf
        if self.is_discrete:
            return self.unequal / max(self.count, 1)
        return math.sqrt(self.squares / self.energy) if self.energy else float(self.squares > 0)

    def _add(self, ours: Tensor, reference: Tensor) -> None:
        if ours.shape != reference.shape:
            self.obstacle = f"has shape {list(ours.shape)}, and eager fp32's has {list(reference.shape)}"
        elif ours.is_complex() != reference.is_complex():
            self.obstacle = f"is {ours.dtype}, and eager fp32's is {reference.dtype}"
        else:
            self.unequal += int((ours != reference).sum()) if self.is_discrete else 0
            reference = _real(reference)
            masks = _has_masking(reference)
            for a, b in zip(_blocks(_real(ours)), _blocks(reference), strict=True):
                self._add_block(*((_masks_to_infinity(a), _masks_to_infinity(b)) if masks else (a, b)))

    def _add_block(self, ours: Tensor, reference: Tensor) -> None:
        is_number = reference.isfinite()
        if not bool((is_number & ours.isfinite()).all()):
            if not ours[is_number].isfinite().all():
                self.obstacle = "holds NaN, infinity or a mask where eager fp32's has a number"
            elif not ours[~is_number].isclose(reference[~is_number], equal_nan=True).all():
                self.obstacle = "lacks an infinity or a mask that eager fp32's has"
            ours, reference = ours[is_number], reference[is_number]
        if self.obstacle or not len(ours):
            return
        difference = (ours - reference).abs_()
        self.squares += float(difference.square().sum())
        self.energy += float(reference.square().sum())
        self.absolute += float(difference.sum())
        self.largest = max(self.largest, float(difference.max()))
        self.low, self.high = min(self.low, float(ours.min())), max(self.high, float(ours.max()))
        self.count += len(ours)


def unmasked(tensor: Tensor) -> Tensor:
    """Its real numbers, with zeros for what is masked or not finite."""
    tensor = _real(tensor)
    return torch.where((_masks_to_infinity(tensor) if _has_masking(tensor) else tensor).isfinite(), tensor, 0)


def _has_masking(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not (is_low := tensor <= _MASKED).any():
        return False
    rest = tensor[~is_low]
    return len(rest) > 0 and bool(rest.abs().max() < _ORDINARY)


def _masks_to_infinity(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(tensor <= _MASKED, -math.inf)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    flat = tensor.reshape(-1)
    return (flat[start : start + _BLOCK].double() for start in range(0, len(flat), _BLOCK))
