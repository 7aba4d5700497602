"""Searches for the largest size that fits."""

from collections.abc import Callable

_MOST_GUESSES = 4


def largest_that_fits(
    fits: Callable[[int], bool], start: int, least: int, most: int, guess: Callable[[], int | None] = lambda: None
) -> int | None:
    """Returns the largest size from `least` to `most` that fits, or None if none does.

    It doubles or halves from `start` until the answer is bracketed, and then bisects. `guess` may save most of that.
    """
    fitting = least - 1
    too_large = most + 1
    size = start
    guesses = 0
    while too_large - fitting > 1:
        if fits(size):
            fitting = size
        else:
            too_large = size
        if too_large > most:  # Nothing has been too large yet, so even a guess may not go beyond the next doubling.
            size = min(2 * fitting, most)
            guess_below = size
        else:
            size = max(least, (fitting + too_large) // 2)
            guess_below = too_large
        if guesses < _MOST_GUESSES:
            guessed = guess()
            if guessed and fitting <= guessed < guess_below:
                size = max(guessed, fitting + 1)
                guesses += 1
    if fitting >= least:
        return fitting
    return None
