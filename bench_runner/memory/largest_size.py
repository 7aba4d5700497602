"""Searches for the largest size that fits."""

from collections.abc import Callable

_MOST_GUESSES = 4


def largest_that_fits(
    fits: Callable[[int], bool], start: int, least: int, most: int, guess: Callable[[], int | None] = lambda: None
) -> int | None:
    """Doubles or halves from `start` until the answer is bracketed, then bisects. `guess` may save most of that."""
    low, high, size = least - 1, most + 1, start  # low fits and high does not, if they were tried at all
    guesses = 0
    while high - low > 1:
        low, high = (size, high) if fits(size) else (low, size)
        size = min(2 * low, most) if high > most else max(least, (low + high) // 2)
        if guesses < _MOST_GUESSES and (guessed := guess()) and low <= guessed < (size if high > most else high):
            size, guesses = max(guessed, low + 1), guesses + 1
    return low if low >= least else None
