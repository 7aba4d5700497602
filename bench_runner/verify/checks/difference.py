"""How far one value lies from another. Errors are relative and in float64, so tiny outputs are no excuse."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

_BLOCK = 2**22  # elements converted at a time, so that a long track needs no float64 copy
# Models mask with -1e4, -1e9 or their type's least number. Counted as numbers, those would drown out all the others.
MASKED = -9e3  # and below
_ORDINARY = 1e3  # Beside masked values, the others stay below this size.
_SWAP = 2  # the discrete values that one near tie can change


@dataclass(frozen=True)
class Obstacle:
    """Why two values cannot be subtracted."""

    phrase: str  # that follows the value's name in a message
    is_nan: bool = False


_NOT_A_NUMBER = Obstacle("holds NaN, infinity or a mask where eager fp32's has a number", is_nan=True)
_LOST_MASK = Obstacle("lacks an infinity or a mask that eager fp32's has")


@dataclass
class Difference:
    """Running sums over the difference between a candidate's tensors and the reference's.

    Numbers are judged by the norm of their difference, and indices, labels and masks by the share that differ.
    """

    is_discrete: bool = False
    obstacle: Obstacle | None = None
    count: int = 0  # of the values that were compared
    unequal: int = 0  # the discrete ones among them that differ
    squares: float = 0.0  # the sum of the squared differences
    energy: float = 0.0  # the sum of the reference's squares
    absolute: float = 0.0  # the sum of the absolute differences
    largest: float = 0.0  # the largest of those
    low: float = math.inf  # the range of the candidate's values
    high: float = -math.inf
    calls: list["Difference"] = field(default_factory=list)  # each call's alone

    @staticmethod
    def of(candidate: Sequence[Tensor], reference: Sequence[Tensor]) -> "Difference":
        """Returns the difference over all calls. Each side has a tensor for each call, of any shape."""
        is_discrete = not any(x.is_floating_point() or x.is_complex() for x in reference)
        calls = [Difference(is_discrete) for _ in reference]
        for call, actual, expected in zip(calls, candidate, reference, strict=True):
            call._add(actual, expected)
        unequal = sum(call.unequal for call in calls)
        return replace(sum(calls, Difference()), is_discrete=is_discrete, unequal=unequal, calls=calls)

    def __add__(self, other: "Difference") -> "Difference":
        """Returns the difference of both as one vector of numbers."""
        return Difference(
            obstacle=self.obstacle or other.obstacle,
            count=self.count + other.count,
            squares=self.squares + other.squares,
            energy=self.energy + other.energy,
            absolute=self.absolute + other.absolute,
            largest=max(self.largest, other.largest),
            low=min(self.low, other.low),
            high=max(self.high, other.high),
        )

    @property
    def error(self) -> float:
        """The relative error, or the share of discrete values that differ. Infinite if there is an obstacle."""
        if self.obstacle:
            return math.inf
        if self.is_discrete:
            return self.unequal / max(self.count, 1)
        if not self.energy:
            return float(self.squares > 0)
        return math.sqrt(self.squares / self.energy)

    def worst_call(self) -> "Difference | None":
        """Returns the difference of the call that differs most. None if there is no choice, or an obstacle.

        A call's output may be faint by chance, as the logits of a doubtful item are. So each counts as at least as
        strong as the output usually is.
        """
        if len(self.calls) < 2 or self.obstacle or not self.count:
            return None
        usual_square = self.energy / self.count
        calls = [
            replace(call, energy=max(call.energy, usual_square * call.count), unequal=max(0, call.unequal - _SWAP))
            for call in self.calls
        ]
        return max(calls, key=lambda call: call.error)

    def _add(self, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape:
            self.obstacle = Obstacle(f"has shape {list(actual.shape)}, and eager fp32's has {list(expected.shape)}")
            return
        if actual.is_complex() != expected.is_complex():
            self.obstacle = Obstacle(f"is {actual.dtype}, and eager fp32's is {expected.dtype}")
            return
        if self.is_discrete:
            self.unequal += int((actual != expected).sum())
        expected = _real(expected)
        has_masking = _has_masking(expected)
        for actual_block, expected_block in zip(_blocks(_real(actual)), _blocks(expected), strict=True):
            if has_masking:
                self._add_block(_masks_to_infinity(actual_block), _masks_to_infinity(expected_block))
            else:
                self._add_block(actual_block, expected_block)

    def _add_block(self, actual: Tensor, expected: Tensor) -> None:
        is_number = expected.isfinite()
        if not bool((is_number & actual.isfinite()).all()):
            if not actual[is_number].isfinite().all():
                self.obstacle = _NOT_A_NUMBER
            elif not actual[~is_number].isclose(expected[~is_number], equal_nan=True).all():
                self.obstacle = _LOST_MASK
            actual = actual[is_number]
            expected = expected[is_number]
        if self.obstacle or not len(actual):
            return
        difference = (actual - expected).abs_()
        self.squares += float(difference.square().sum())
        self.energy += float(expected.square().sum())
        self.absolute += float(difference.sum())
        self.largest = max(self.largest, float(difference.max()))
        self.low = min(self.low, float(actual.min()))
        self.high = max(self.high, float(actual.max()))
        self.count += len(actual)


def unmasked(tensor: Tensor) -> Tensor:
    """Returns the tensor's real numbers, with zeros for what is masked or not finite."""
    tensor = _real(tensor)
    marked = _masks_to_infinity(tensor) if _has_masking(tensor) else tensor
    return torch.where(marked.isfinite(), tensor, 0)


def _has_masking(tensor: Tensor) -> bool:
    """Whether it holds very low numbers that stand for a mask, beside ordinary ones."""
    if not tensor.is_floating_point():
        return False
    is_low = tensor <= MASKED
    if not is_low.any():
        return False
    rest = tensor[~is_low]
    return len(rest) > 0 and bool(rest.abs().max() < _ORDINARY)


def _masks_to_infinity(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(tensor <= MASKED, -math.inf)


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    flat = tensor.reshape(-1)
    return (flat[start : start + _BLOCK].double() for start in range(0, len(flat), _BLOCK))
