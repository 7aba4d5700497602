"""What NVIDIA's management library says about one card. Whatever it refuses is None."""

import os
from collections.abc import Callable
from typing import Any

import pynvml


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


class Card:
    def __init__(self, uuid: str) -> None:
        """Found by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""
        _ask(pynvml.nvmlInit)
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        handles = (_ask(pynvml.nvmlDeviceGetHandleByUUID, prefix + bare) for prefix in ("GPU-", "MIG-"))
        self._handle = next((handle for handle in handles if handle is not None), None)

    def driver_version(self) -> str | None:
        version: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
        return version

    def own_bytes(self) -> int | None:
        """This process's memory on the card. In a container, NVML may know us by the host's process id."""
        if self._handle is None:
            return None
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle) or []
        return next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)
