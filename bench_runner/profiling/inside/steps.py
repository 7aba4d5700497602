"""Tells, from the order of a thread's events, where its steps begin."""

from collections.abc import Hashable

MOST_CALLS = 1000  # of a step. A loop that seems to wait for a backward pass or an update may never get one.


class StepFinder:
    """A step begins when the script comes back to a call, or has fetched a batch, and no update is outstanding.

    So a step of training runs from one update to the next, with all its micro-batches, models and optimizers.
    A caller is a module together with the stack that calls it.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._callers: set[Hashable] = set()  # in this step
        self._callers_since_backward: set[Hashable] = set()
        self._first_callers: set[Hashable] = set()  # those that have begun a step
        self._trained_callers: set[Hashable] = set()  # those that a backward pass has followed
        self._untrained_callers: set[Hashable] = set()  # in training mode, since the last batch or backward pass
        self._has_fetched = False
        self._awaits_backward = False
        self._awaits_update = False
        self._has_optimizer = False
        self._has_only_repeated = True  # So far, steps began only because a call in training came again.

    def note_batch(self) -> None:
        self._has_fetched = True
        self._untrained_callers.clear()

    def note_backward(self) -> bool:
        """Returns whether the steps so far have turned out to be parts of one, such as an unrolled cell's calls."""
        were_parts = self._has_only_repeated and not self._trained_callers
        self._trained_callers |= self._callers_since_backward | self._untrained_callers
        self._untrained_callers.clear()
        self._callers_since_backward.clear()
        self._awaits_backward = False
        self._awaits_update = self._has_optimizer
        return were_parts

    def note_update(self) -> None:
        self._awaits_update = False

    def begins_step(self, caller: Hashable, is_training: bool, has_optimizer: bool) -> bool:
        """Notes a model's call, and returns whether it is the first of a step.

        `is_training` says that gradients are on, and the model is in training mode.
        """
        self._has_optimizer = has_optimizer
        begins = not self._calls or self._comes_back(caller, is_training)
        if begins and self._calls and (self._has_fetched or not is_training):
            self._has_only_repeated = False
        if is_training:
            self._untrained_callers.add(caller)
        if begins:
            self._first_callers.add(caller)
        if begins or self._calls >= MOST_CALLS:
            begins = True
            self._clear_step()
        self._calls += 1
        self._callers.add(caller)
        self._callers_since_backward.add(caller)
        self._has_fetched = False
        if is_training and caller in self._trained_callers:
            self._awaits_backward = True
        return begins

    def _comes_back(self, caller: Hashable, is_training: bool) -> bool:
        repeats_without_backward = caller in self._callers_since_backward
        if self._awaits_backward:
            return self._has_fetched and repeats_without_backward
        if self._awaits_update:
            # An epoch may end in the middle of an accumulation, and validation follow.
            return repeats_without_backward and not is_training
        return self._has_fetched or caller in self._callers or caller in self._first_callers

    def _clear_step(self) -> None:
        self._calls = 0
        self._callers.clear()
        self._callers_since_backward.clear()
        self._awaits_backward = False
        self._awaits_update = False
