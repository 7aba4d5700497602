"""How many of an export's calls were fast, and why the others were not. This module imports no torch."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import TypedDict

MOST_REASONS = 32  # A guard's message may hold an input's values.
_OTHER_REASONS = "Other reasons"


class Calls(TypedDict):
    """What `calls` returns."""

    fast: int
    original: int  # the calls that went to the model's own code
    reasons: dict[str, int]  # for those, the most frequent first


class CallCounts:
    """The running totals of one program, which several threads may add to."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Starts from nothing, with a new lock, as a forked process must."""
        self._lock = threading.Lock()
        self._fast = 0
        self._reasons: Counter[str] = Counter()

    def note_fast(self) -> None:
        with self._lock:
            self._fast += 1

    def note_original(self, reason: str) -> bool:
        """Counts a call that went to the model's own code. Returns whether it is the first for that reason."""
        with self._lock:
            if reason not in self._reasons and len(self._reasons) >= MOST_REASONS:
                reason = _OTHER_REASONS
            self._reasons[reason] += 1
            return self._reasons[reason] == 1

    def so_far(self) -> Calls:
        with self._lock:
            return Calls(fast=self._fast, original=self._reasons.total(), reasons=dict(self._reasons))


def total(parts: Iterable[Calls]) -> Calls:
    fast = 0
    reasons: Counter[str] = Counter()
    for calls in parts:
        fast += calls["fast"]
        reasons.update(calls["reasons"])
    return Calls(fast=fast, original=reasons.total(), reasons=dict(reasons.most_common()))
