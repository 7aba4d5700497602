"""How a further part of `profile` takes part in watching a script."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from bench_runner.portable.outermost import ModuleCall
from bench_runner.scripts.place import Place

# The module's class, the method, the file and line, and whether it is in training mode and gradients are on
CallKind = tuple[type, str, str, int, bool, bool]


def kind_of(call: ModuleCall, place: Place) -> CallKind:
    is_training = getattr(call.module, "training", False)  # A frozen TorchScript module has no mode.
    return type(call.module), call.method, place.file, place.line, is_training, torch.is_grad_enabled()


class Observer(ABC):
    """Looks at calls briefly, and at a few steps closely. Inspected steps do not count towards the phases.

    Of a quick and steady loop, it sees every batch but only some steps.
    """

    def on_call(self, call: ModuleCall, name: str, place: Place) -> None:  # noqa: B027
        """Called before each outermost call, with the module's name in the profile. It may take microseconds."""

    def on_return(  # noqa: B027
        self, call: ModuleCall, name: str, place: Place, result: Any, duration_s: float, is_timed: bool
    ) -> None:
        """Called after each outermost call, in its thread. `is_timed` says whether its step counts."""

    def on_repeats(self, kind: CallKind, calls: int, time_s: float) -> None:  # noqa: B027
        """Called with the calls of the steps that it has not seen. Their phases follow, each once."""

    def on_batch(  # noqa: B027
        self,
        loader: DataLoader[Any],
        iterator: Any,
        place: Place,
        wait_s: float,
        cpu_s: float,
        is_first: bool,
        is_timed: bool,
    ) -> None:
        """Called after each batch. The wait for an epoch's first includes starting it, and ending the one before."""

    def on_phase(self, phase: str) -> None:  # noqa: B027
        """Called with `backward` after each backward pass, and with `optimizer` after each optimizer's step."""

    def wants_inspection(self, steps: int, elapsed_s: float) -> bool:
        """Asked before each step, with the number and the time of those that were timed. One inspects at a time."""
        return False

    def begin_inspection(self) -> None:  # noqa: B027
        """Called in the step's thread, before its first call of a module."""

    def inspect_call(self, call: ModuleCall, name: str, proceed: Callable[[], Any]) -> Any:
        """Makes an outermost call of the step that this observer inspects, and returns its result."""
        return proceed()

    def end_inspection(self) -> None:  # noqa: B027
        """Called in the same thread before the next step's first call, or else before `result`."""

    def detach(self) -> None:  # noqa: B027
        """Undoes the observer's patches, in a forked process. It takes no lock and writes nothing."""

    @abstractmethod
    def result(self) -> Any:
        """Returns what was observed, as JSON values."""
