"""What a benchmark needs from a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from bench_runner.experiment.config import Precision


@dataclass
class MemoryWatch:
    """Call `begin_step` before the step of interest. The figures are filled in when the watch ends."""

    begin_step: Callable[[], None]
    peak_bytes: int | None = None
    before_step_bytes: int | None = None
    reserved_bytes: int | None = None
    context_bytes: int | None = None


class Device(ABC):
    torch_device: torch.device
    is_asynchronous = False  # whether a call returns before its work is done

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock

    @abstractmethod
    def synchronize(self) -> None:
        """Waits until all launched work has ended."""

    @abstractmethod
    def mark(self) -> Any:
        """Notes when the work launched so far will have ended, without waiting for it."""

    @abstractmethod
    def between(self, start: Any, end: Any) -> float:
        """The seconds between two marks. Synchronise first."""

    @contextmanager
    def side_stream(self) -> Iterator[Callable[[], None]]:
        """Within it, this thread's copies overlap the other threads' work. Yields the function that waits for them."""
        yield lambda: None

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """Keeps the memory of tensors from a side stream until the main stream's work on them is done."""

    def random_state(self) -> torch.Tensor:
        """It changes whenever a random number is drawn."""
        return torch.get_rng_state()

    def is_crowded(self) -> bool:
        """Whether memory is so short that libraries may have taken slower ways which need less."""
        return False

    @abstractmethod
    def set_up(self, precision: Precision, cudnn_benchmark: bool) -> None:
        """Sets the process-wide switches, or raises Unsupported."""

    @abstractmethod
    def watch_memory(self) -> AbstractContextManager[MemoryWatch]:
        """Enter before the model is built."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The device's columns."""


def open_device(name: str) -> Device:
    """`name` is `cpu` or `cuda:N`."""
    from bench_runner.measure.cpu import Cpu
    from bench_runner.measure.cuda import Cuda

    return Cpu() if name == "cpu" else Cuda(int(name.partition(":")[2]))
