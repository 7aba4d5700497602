"""How a further part of `profile` takes part in watching a script."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from bench_runner.portable.outermost import ModuleCall
from bench_runner.scripts.place import Place


class Observer(ABC):
    """Looks at every call briefly, and at a few steps closely. Inspected steps do not count towards the phases."""

    def on_call(self, call: ModuleCall, name: str, place: Place) -> None:  # noqa: B027
        """Called before each outermost call, with the module's name in the profile. It may take microseconds."""

    def on_return(  # noqa: B027
        self, call: ModuleCall, name: str, place: Place, result: Any, duration_s: float, is_timed: bool
    ) -> None:
        """Called after each outermost call, in its thread. `is_timed` says whether its step counts."""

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
