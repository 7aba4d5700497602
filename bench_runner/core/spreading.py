"""Orders values so that any first few of them are a stratified sample."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the interval from 0 to 1 as evenly as any can.


def spread(ranked: Sequence[T]) -> list[T]:
    """Returns the values in an order whose every beginning is spread evenly over their ranks. The middle is first."""
    turns = sorted(range(len(ranked)), key=lambda turn: (0.5 + turn * _GOLDEN) % 1)
    by_turn = dict(zip(turns, ranked, strict=True))
    return [by_turn[turn] for turn in range(len(ranked))]
