"""Finds the device that `device=` means on this machine."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.devices.spec import CPU, DeviceId, DeviceKind, kind_of
from bench_runner.protocol import Accelerators, Requests
from bench_runner.run.device_lock import DeviceLock
from bench_runner.run.workers.other_nodes import OtherNode
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import WorkerFailed


def ranks_on_each(ranks: int, other_nodes: Sequence[OtherNode]) -> int:
    """The ranks that each node of a job takes."""
    return math.ceil(ranks / (1 + len(other_nodes)))


class Devices:
    """This machine's devices, as the workers of one pool see them."""

    def __init__(
        self, pool: WorkerPool, granted: DeviceKind | None = None, other_nodes: Sequence[OtherNode] = ()
    ) -> None:
        """`granted` is the kind of device that a scheduler gave this job. It is then what `auto` means."""
        self.pool = pool
        self._granted = granted
        self.other_nodes = other_nodes

    @cached_property
    def _gpus(self) -> Accelerators:
        try:
            with self.pool.client() as worker:
                return worker.call(Requests.accelerators)
        except WorkerFailed as failure:
            raise UsageError(f"Cannot look for GPUs: {failure} To do without, add device=cpu.") from None

    @cached_property
    def _cpu(self) -> Figures:
        try:
            with self.pool.client() as worker:
                return worker.call(Requests.describe, CPU.name)
        except WorkerFailed as failure:
            raise UsageError(f"Cannot describe this machine: {failure}") from None

    @property
    def is_granted(self) -> bool:
        return self._granted is not None

    @property
    def gpus(self) -> list[Figures]:
        """The device columns of each GPU."""
        return list(self._gpus["cards"])

    @property
    def gpu_count(self) -> int:
        return len(self.gpus)

    @property
    def why_no_gpu(self) -> str:
        return str(self._gpus["reason"])

    @property
    def gpu_kind(self) -> DeviceKind | None:
        if self.gpus:
            return kind_of(self.gpus[0]["device"])
        return None

    def resolve(self, wanted: str) -> str:
        """The device that `device=wanted` means, such as `cuda:0`. The CPU never stands in for a GPU."""
        device = self._auto_device() if wanted == "auto" else DeviceId.parse(wanted)
        if not device.kind.is_accelerator:
            return str(device)
        visible = self.pool.mask_of(device.kind)
        mask = ""
        if visible is not None:
            mask = f" ({device.kind.mask_variable}={visible})"
        if device.kind != self.gpu_kind:
            who = "This job asked for" if wanted == "auto" else f"device={wanted} needs"
            cause = f"this machine's are {self.gpu_kind.name}" if self.gpu_kind else self.why_no_gpu
            raise UsageError(f"{who} a GPU, but {cause}{mask}. Use device=cpu.")
        index = device.index or 0
        if index >= self.gpu_count:
            names = ", ".join(gpu["device"] for gpu in self.gpus)
            raise UsageError(f"device={wanted} does not exist{mask}. Choose from: {names}.")
        return str(DeviceId(device.kind, index))

    def _auto_device(self) -> DeviceId:
        return DeviceId(self._granted or self.gpu_kind or CPU)

    def for_ranks(self, wanted: str, ranks: int) -> list[str]:
        """The devices of the ranks that run on this machine."""
        here = ranks_on_each(ranks, self.other_nodes)
        devices = DeviceId.parse(self.resolve(wanted)).and_following(here)
        if devices[-1].index is not None and devices[-1].index >= self.gpu_count:
            raise UsageError(
                f"world_size={ranks} needs {here} GPUs from {devices[0]} on, and there are {self.gpu_count}."
            )
        return list(map(str, devices))

    def describe(self, device: str) -> Figures:
        """The columns of a device and of its machine."""
        index = DeviceId.parse(device).index
        if index is None:
            return self._cpu
        return self._cpu | self.gpus[index]

    def describe_machine(self) -> Figures:
        """The machine's columns, for a row that got no device."""
        return {name: value for name, value in self._cpu.items() if not name.startswith("device")}

    @contextmanager
    def reserved(
        self, devices: Sequence[str], note: Callable[[str], None], stop: threading.Event | None = None
    ) -> Iterator[None]:
        """Waits until no other measurement uses the devices. A scheduler has seen to that already."""
        described = [] if self._granted else map(self.describe, set(devices))
        with ExitStack() as stack:
            # All commands take them in one order, so that two never wait for each other.
            for columns in sorted(described, key=lambda columns: str(columns.get("device_uuid"))):
                stack.enter_context(DeviceLock(columns).held(note, stop))
            yield
