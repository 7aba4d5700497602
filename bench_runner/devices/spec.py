"""The kinds of device, and the ids that name one. Another kind needs a line here and a back end in `devices/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bench_runner.core.errors import nearest

ASSUMED_CONTEXT_BYTES = 2**30  # where NVML cannot tell us the CUDA context's size


@dataclass(frozen=True)
class DeviceKind:
    name: str  # as `device=` and torch spell it
    implementation: str
    is_accelerator: bool = False  # Those are numbered, have memory of their own, and work while Python goes on.
    mask_variable: str | None = None  # that hides some of them from a process
    has_cuda_switches: bool = False  # TF32 and cuDNN's autotuning


CPU = DeviceKind("cpu", "bench_runner.devices.cpu:Cpu")
CUDA = DeviceKind("cuda", "bench_runner.devices.cuda:Cuda", True, "CUDA_VISIBLE_DEVICES", has_cuda_switches=True)
KINDS = {kind.name: kind for kind in (CPU, CUDA)}
ACCELERATORS = [kind for kind in KINDS.values() if kind.is_accelerator]  # `auto` takes the first that is there.


@dataclass(frozen=True)
class DeviceId:
    kind: DeviceKind
    index: int | None = None  # None for the CPU, and for any accelerator of its kind

    @classmethod
    def parse(cls, text: str) -> "DeviceId":
        name, has_index, index = text.partition(":")
        kind = KINDS.get(name)
        if kind is None or (has_index and not (kind.is_accelerator and index.isascii() and index.isdecimal())):
            choices = ["auto", *KINDS, *(f"{kind.name}:N" for kind in ACCELERATORS)]
            raise ValueError(nearest(CUDA.name if "gpu" in text.lower() else text, choices))
        return cls(kind, int(index) if has_index else None)

    def __str__(self) -> str:
        return self.kind.name if self.index is None else f"{self.kind.name}:{self.index}"

    def and_following(self, count: int) -> list["DeviceId"]:
        """One for each rank. Those on the CPU share it."""
        return [self if self.index is None else DeviceId(self.kind, self.index + rank) for rank in range(count)]


def kind_of(device: str) -> DeviceKind:
    """Of a row's `device`. A kind that only a later release knows is some accelerator."""
    name = device.partition(":")[0]
    return KINDS.get(name) or DeviceKind(name, "", is_accelerator=True)


def has_tf32(columns: Mapping[str, Any]) -> bool:
    """Of the device that a row describes. One that does not say was taken for a GPU with TF32."""
    known = columns.get("has_tf32")
    return kind_of(columns.get("device") or CPU.name).has_cuda_switches if known is None else bool(known)
