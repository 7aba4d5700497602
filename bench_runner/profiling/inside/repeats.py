"""Spares the observers most steps of a quick, steady loop. They cost more than timing a step does."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from bench_runner.profiling.inside.observer import CallKind

_FIRST_STEPS = 40  # are all observed, and so are those of
_FIRST_S = 1.0
_FIRST_CALLS = 20  # of each kind
_GAP_S = 0.3  # between two observed steps, on average
_MOST_KINDS = 1024


@dataclass(slots=True)
class _Repeated:
    calls: int = 0
    time_s: float = 0.0


class Repeats:
    """What one thread's quiet steps have done since the observers last heard of it."""

    def __init__(self) -> None:
        self.is_quiet = False  # whether the present step is
        self.phases: set[str] = set()
        self._observed_calls: Counter[CallKind] = Counter()
        self._repeated: dict[CallKind, _Repeated] = {}
        self._next_observed_s = 0.0
        self._random = random.Random(0)

    def begins_quiet_step(self, now_s: float) -> bool:
        self.is_quiet = now_s < self._next_observed_s
        return self.is_quiet

    def begin_observed_step(self, now_s: float, timed_steps: int, timed_s: float, follows_inspection: bool) -> None:
        self.is_quiet = False
        self._next_observed_s = now_s
        if timed_steps >= _FIRST_STEPS and timed_s >= _FIRST_S and not follows_inspection:
            self._next_observed_s += _GAP_S * self._random.uniform(0.5, 1.5)  # A fixed gap could keep pace with steps.

    def is_repeat(self, kind: CallKind) -> bool:
        """Returns whether the observers can do without this call. A new kind ends the step's quiet."""
        if self.is_quiet and self._observed_calls[kind] >= _FIRST_CALLS:
            return True
        self.is_quiet = False
        if kind in self._observed_calls or len(self._observed_calls) < _MOST_KINDS:
            self._observed_calls[kind] += 1
        return False

    def add(self, kind: CallKind, duration_s: float) -> None:
        repeated = self._repeated.get(kind) or self._repeated.setdefault(kind, _Repeated())
        repeated.calls += 1
        repeated.time_s += duration_s

    def catch_up(self, tell: Callable[..., None]) -> None:
        """`tell` calls a method of each observer."""
        while self._repeated:
            kind, repeated = self._repeated.popitem()
            tell("on_repeats", kind, repeated.calls, repeated.time_s)
        while self.phases:
            tell("on_phase", self.phases.pop())
