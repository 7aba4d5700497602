"""Chooses the steps to inspect, and tells whether they are like the others."""

import threading
from collections import Counter, defaultdict

import torch

from bench_runner.portable.outermost import ModuleCall, tensors_in

_TIME_SHARE = 0.003  # that tracing may add to the run
# A new module gets one warm inspection beyond that, if it costs no more than either of these.
_FREE_COST_S = 0.15
_EXTRA_TIME_SHARE = 0.01
_SPACING = 1.5  # Each inspected step comes this many times later than the one before.
_LEAST_GAP = 3  # timed steps
_MOST_EXTRA_STEPS = 8  # for modules that appear later
_TYPICAL_SHARE = 0.9  # of the steps
_MOST_SIGNATURES = 10_000

Signature = dict[str, int]  # for each module, a hash of the shapes and the gradient mode of a step's calls


class Schedule:
    """Spreads the inspections over a run of unknown length."""

    def __init__(self) -> None:
        self._next_step = 1
        self._spent_s = 0.0
        self._last_cost_s = 0.0
        self._has_new_module = False
        self._extra_steps = 0

    def note_new_module(self) -> None:
        self._has_new_module = True

    def note_cost(self, seconds: float) -> None:
        self._spent_s += seconds
        self._last_cost_s = seconds

    def takes_step(self, timed_steps: int, elapsed_s: float) -> bool:
        if not timed_steps:
            return False
        is_affordable = self._last_cost_s <= max(_FREE_COST_S, _EXTRA_TIME_SHARE * elapsed_s)
        if self._has_new_module and is_affordable and self._extra_steps < _MOST_EXTRA_STEPS:
            self._has_new_module = False
            self._extra_steps += 1
        elif timed_steps < self._next_step or self._spent_s > _TIME_SHARE * elapsed_s:
            return False
        self._next_step = max(timed_steps + _LEAST_GAP, round(timed_steps * _SPACING))
        return True


def sign(signature: Signature, call: ModuleCall, name: str) -> None:
    """Adds a call to its step's signature."""
    shapes = [tensor.shape for tensor in tensors_in((call.args, call.kwargs)) if not tensor.is_nested]
    signature[name] = hash((signature.get(name), torch.is_grad_enabled(), *shapes))


class Signatures:
    """Counts the steps that call a module in the same way."""

    def __init__(self) -> None:
        self.steps = 0
        self._open: dict[int, Signature] = defaultdict(dict)  # by thread
        self._counts: Counter[tuple[str, int]] = Counter()

    def begin_step(self) -> None:
        self._close(threading.get_ident())
        self.steps += 1

    def note_call(self, call: ModuleCall, name: str) -> None:
        sign(self._open[threading.get_ident()], call, name)

    def end(self) -> None:
        for thread in list(self._open):
            self._close(thread)

    def typical_modules(self, signature: Signature) -> list[str]:
        """Returns the modules that nearly all steps have called like this."""
        return [name for name, digest in signature.items() if self._counts[name, digest] >= _TYPICAL_SHARE * self.steps]

    def _close(self, thread: int) -> None:
        for key in self._open.pop(thread, {}).items():
            if key in self._counts or len(self._counts) < _MOST_SIGNATURES:
                self._counts[key] += 1
