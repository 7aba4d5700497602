"""What a benchmark needs from a device."""

import pkgutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from bench_runner.config.precision import Precision
from bench_runner.core.columns import Figures
from bench_runner.devices.spec import DeviceId, DeviceKind
from bench_runner.protocol import Accelerators

STEP_BEGINS = "bench_runner::step_begins"  # in a profile


@dataclass
class MemoryWatch:
    """The memory of one step. Call `begin_step` before that step. The figures are filled in when the watch ends."""

    begin_step: Callable[[], None]
    peak_bytes: int | None = None  # the most that was allocated at once
    before_step_bytes: int | None = None
    reserved_bytes: int | None = None  # the most that a caching allocator held, in use or not
    context_bytes: int | None = None  # what the process holds on the device beside that allocator
    events: Sequence[Any] = ()  # the profiler's tree of events


class Device(ABC):
    """A device's clock, memory and switches. An accelerator's constructor takes its index."""

    torch_device: torch.device
    is_asynchronous = False  # whether a call returns before its work is done
    has_tf32 = False
    outside_method = ""  # the `memory_method` of `watch_from_outside`
    collectives = "gloo"  # the back end of torch.distributed
    profiler_activity: torch.profiler.ProfilerActivity | None = None  # beside the CPU's

    @classmethod
    def find(cls) -> Accelerators:
        """Returns the columns of each accelerator of this kind, without starting work on any."""
        return {"cards": [], "reason": None}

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
        """Returns the seconds between two marks. Synchronise first."""

    @contextmanager
    def side_stream(self) -> Iterator[Callable[[], None]]:
        """Within it, this thread's copies overlap the other threads' work. Yields the function that waits for them."""
        yield lambda: None

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """Keeps the memory of tensors from a side stream until the main stream's work on them is done."""

    def random_state(self) -> torch.Tensor:
        """Returns the state of the generators, which changes whenever a random number is drawn."""
        return torch.get_rng_state()

    def is_crowded(self) -> bool:
        """Returns whether memory is so short that libraries may have taken slower ways which need less."""
        return False

    @abstractmethod
    def set_up(self, precision: Precision, cudnn_benchmark: bool) -> None:
        """Sets the process-wide switches, or raises Unsupported."""

    @abstractmethod
    def watch_memory(self) -> AbstractContextManager[MemoryWatch]:
        """Returns a watch over torch's allocations, to be entered before the model is built."""

    def limit_memory(self, limit_bytes: int) -> None:  # noqa: B027
        """Makes an allocation beyond the limit fail. The host's memory is bounded elsewhere."""

    def watch_from_outside(self, step: Callable[[], object], drop: Callable[[], None]) -> MemoryWatch:
        """Returns a step's peak whatever allocator serves it, less what remains once `drop` has freed the program."""
        return MemoryWatch(lambda: None)

    @abstractmethod
    def describe(self) -> Figures:
        """Returns the device's columns."""


def back_end(kind: DeviceKind) -> type[Device]:
    """Imports the class of a kind of device."""
    return pkgutil.resolve_name(kind.implementation)


def open_device(name: str) -> Device:
    """Returns the device with a name such as `cpu` or `cuda:0`."""
    device = DeviceId.parse(name)
    device_class: Callable[..., Device] = back_end(device.kind)
    if device.index is None:
        return device_class()
    return device_class(device.index)
