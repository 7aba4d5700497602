"""The kinds of device, and the ids that name one. Another kind needs a line here and a back end in `devices/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bench_runner.core.errors import nearest

ASSUMED_CONTEXT_BYTES = 2**30  # where NVML cannot tell us the CUDA context's size


@dataclass(frozen=True)
class DeviceKind:
    """What the supervisor knows about a kind of device, without importing torch."""

    name: str  # as `device=` and torch spell it
    implementation: str  # its `Device`, as `module:name`
    is_accelerator: bool = False  # Those are numbered, have memory of their own, and work while Python goes on.
    mask_variable: str | None = None  # that hides some of them from a process
    has_cuda_switches: bool = False  # TF32 and cuDNN's autotuning


CPU = DeviceKind("cpu", "bench_runner.devices.cpu:Cpu")
CUDA = DeviceKind(
    "cuda",
    "bench_runner.devices.cuda:Cuda",
    is_accelerator=True,
    mask_variable="CUDA_VISIBLE_DEVICES",
    has_cuda_switches=True,
)
KINDS = {kind.name: kind for kind in (CPU, CUDA)}
ACCELERATORS = [kind for kind in KINDS.values() if kind.is_accelerator]  # `auto` takes the first that is there.


@dataclass(frozen=True)
class DeviceId:
    """A device as `device=` names it: `cpu`, `cuda` or `cuda:1`."""

    kind: DeviceKind
    index: int | None = None  # None for the CPU, and for any accelerator of its kind

    @classmethod
    def parse(cls, text: str) -> "DeviceId":
        """Reads a device's name. A ValueError's message lists the valid ones."""
        name, has_index, index = text.partition(":")
        kind = KINDS.get(name)
        if kind and not has_index:
            return cls(kind)
        if kind and kind.is_accelerator and index.isascii() and index.isdecimal():
            return cls(kind, int(index))
        choices = ["auto", *KINDS, *(f"{accelerator.name}:N" for accelerator in ACCELERATORS)]
        meant = CUDA.name if "gpu" in text.lower() else text
        raise ValueError(nearest(meant, choices))

    def __str__(self) -> str:
        if self.index is None:
            return self.kind.name
        return f"{self.kind.name}:{self.index}"

    def and_following(self, count: int) -> list["DeviceId"]:
        """Returns a device for each of `count` ranks, from this one on. Ranks on the CPU share it."""
        if self.index is None:
            return [self] * count
        return [DeviceId(self.kind, self.index + rank) for rank in range(count)]


def kind_of(device: str) -> DeviceKind:
    """Returns the kind of a row's `device`. A kind that only a later release knows is some accelerator."""
    name = device.partition(":")[0]
    return KINDS.get(name) or DeviceKind(name, implementation="", is_accelerator=True)


def has_tf32(columns: Mapping[str, Any]) -> bool:
    """Returns whether the device that these columns describe has TF32. A GPU whose row does not say counts as one."""
    recorded = columns.get("has_tf32")
    if recorded is not None:
        return bool(recorded)
    return kind_of(columns.get("device") or CPU.name).has_cuda_switches
