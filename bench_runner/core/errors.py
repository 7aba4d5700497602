"""The errors that reach a user as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class BenchError(Exception):
    """Something failed after the work began. The command exits 1."""


class UsageError(BenchError):
    """The command or its config is wrong, and nothing ran. The command exits 2."""


def nearest(word: str, choices: Iterable[str], most_listed: int = 20) -> str:
    """Returns a hint that offers the closest valid choice, and lists the choices if they are few or none is close."""
    names = list(choices)
    close = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.6)
    sentences = []
    if close:
        sentences.append(f"Did you mean {close[0]}?")
    if names and (len(names) <= most_listed or not close):
        shown = names[: 2 * most_listed]
        ending = ", ..." if len(shown) < len(names) else "."
        sentences.append(f"Choose from: {', '.join(shown)}{ending}")
    return " ".join(sentences)
