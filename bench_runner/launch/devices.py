"""Finds the device that `device=` means on this machine."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from bench_runner.errors import UsageError
from bench_runner.launch.device_lock import DeviceLock
from bench_runner.launch.slurm.other_nodes import OtherNode
from bench_runner.launch.workers import WorkerFailed, WorkerPool


def ranks_on_each(ranks: int, other_nodes: Sequence[OtherNode]) -> int:
    return math.ceil(ranks / (1 + len(other_nodes)))


def rank_devices(first: str, ranks: int) -> list[str]:
    return [first if first == "cpu" else f"cuda:{int(first.partition(':')[2]) + rank}" for rank in range(ranks)]


class Devices:
    def __init__(self, pool: WorkerPool, granted: str | None = None, other_nodes: Sequence[OtherNode] = ()) -> None:
        """`granted` is `cpu` or `cuda` in a job that a scheduler gave that to. It is then what `auto` means."""
        self.pool = pool
        self._granted, self.other_nodes = granted, other_nodes

    @cached_property
    def _gpus(self) -> dict[str, Any]:
        try:
            return dict(self.pool.ask("gpus"))
        except WorkerFailed as failure:
            raise UsageError(f"Cannot look for GPUs: {failure} To do without, add device=cpu.") from None

    @cached_property
    def _cpu(self) -> dict[str, Any]:
        try:
            return dict(self.pool.ask("describe", device="cpu"))
        except WorkerFailed as failure:
            raise UsageError(f"Cannot describe this machine: {failure}") from None

    @property
    def is_granted(self) -> bool:
        return self._granted is not None

    @property
    def gpus(self) -> list[dict[str, Any]]:
        """The device columns of each."""
        return list(self._gpus["cards"])

    @property
    def gpu_count(self) -> int:
        return len(self.gpus)

    @property
    def why_no_gpu(self) -> str:
        return str(self._gpus["reason"])

    def resolve(self, wanted: str) -> str:
        """`cpu` or `cuda:N`. A GPU that was asked for is never replaced by the CPU."""
        meant = (self._granted or ("cuda" if self.gpu_count else "cpu")) if wanted == "auto" else wanted
        if meant == "cpu":
            return meant
        index, visible = int(meant.partition(":")[2] or 0), self.pool.visible_gpus
        mask = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})"
        if not self.gpu_count:
            who = "This job asked for" if wanted == "auto" else f"device={wanted} needs"
            raise UsageError(f"{who} a GPU, but {self.why_no_gpu}{mask}. Use device=cpu.")
        if index >= self.gpu_count:
            names = ", ".join(f"cuda:{number}" for number in range(self.gpu_count))
            raise UsageError(f"device={wanted} does not exist{mask}. Choose from: {names}.")
        return f"cuda:{index}"

    def for_ranks(self, wanted: str, ranks: int) -> list[str]:
        """The devices of the ranks that run on this machine."""
        here = ranks_on_each(ranks, self.other_nodes)
        devices = rank_devices(self.resolve(wanted), here)
        if devices[0] != "cpu" and int(devices[-1].partition(":")[2]) >= self.gpu_count:
            raise UsageError(
                f"world_size={ranks} needs {here} GPUs from {devices[0]} on, and there are {self.gpu_count}."
            )
        return devices

    def describe(self, device: str) -> dict[str, Any]:
        return self._cpu if device == "cpu" else self._cpu | self.gpus[int(device.partition(":")[2])]

    def describe_machine(self) -> dict[str, Any]:
        return {name: value for name, value in self.describe("cpu").items() if not name.startswith("device")}

    @contextmanager
    def reserved(
        self, devices: Sequence[str], note: Callable[[str], None], stop: threading.Event | None = None
    ) -> Iterator[None]:
        """Waits until no other measurement uses the devices. A scheduler has seen to that already."""
        described = [] if self._granted else map(self.describe, set(devices))
        with ExitStack() as stack:
            # All commands take them in one order, so that two never wait for each other.
            for one in sorted(described, key=lambda one: str(one.get("device_uuid"))):
                stack.enter_context(DeviceLock(one).held(note, stop))
            yield
