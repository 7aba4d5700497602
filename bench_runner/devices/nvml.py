"""What NVIDIA's management library says about one card. Whatever it refuses is None."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from bench_runner.core import units

_POWER_INSTANT = 186  # NVML_FI_DEV_POWER_INSTANT, which early releases of pynvml 12 do not name
_IDLE_MEMORY = 0.25  # The driver and a desktop take less than this share.


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def common_capability() -> tuple[int, int] | None:
    """The compute capability, if every card of the machine has the same."""
    _ask(pynvml.nvmlInit)
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0)]
    found = {None if handle is None else _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) for handle in handles}
    _ask(pynvml.nvmlShutdown)
    return found.pop() if len(found) == 1 else None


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
        processes = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
        return next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._handle is None else _ask(function, self._handle, *arguments)

    def process_ids(self) -> set[int]:
        return {process.pid for process in self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []}

    def why_busy(self) -> str | None:
        """What would disturb or stop a new worker, as far as NVML tells."""
        mode = self._ask(pynvml.nvmlDeviceGetComputeMode)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return "its compute mode admits no process"
        # This process only waits, so its own context is in the way only where there can be no second.
        harmless = set() if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS else {os.getpid()}
        if others := self.process_ids() - harmless:
            return f"process {min(others)} is using it"
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)  # which also has the processes of other containers
        if memory and memory.used > _IDLE_MEMORY * memory.total:
            return f"{units.size(memory.used)} of its memory are taken"
        return None

    def free_bytes(self) -> int | None:
        return getattr(self._ask(pynvml.nvmlDeviceGetMemoryInfo), "free", None)

    def instant_power_w(self) -> float | None:
        """From Ampere on, nvmlDeviceGetPowerUsage is the mean of the last second instead."""
        fields = self._ask(pynvml.nvmlDeviceGetFieldValues, [_POWER_INSTANT])
        if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        return _scaled(fields[0].value.uiVal, 1e-3)

    def energy_j(self) -> float | None:
        """Of the whole card, since the driver was loaded."""
        return _scaled(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption), 1e-3)

    def clock_events(self) -> int | None:
        """A bit for each reason that the clocks are held down. Older drivers know only the second name."""
        names = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
        answers = (self._ask(getattr(pynvml, name)) for name in names if hasattr(pynvml, name))
        return next((answer for answer in answers if answer is not None), None)

    def readings(self) -> dict[str, float | None]:
        """By column."""
        busy, memory = self._ask(pynvml.nvmlDeviceGetUtilizationRates), self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        return {
            "gpu_temperature_c": self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            "gpu_utilization_percent": getattr(busy, "gpu", None),
            "gpu_memory_utilization_percent": getattr(busy, "memory", None),
            **{f"gpu_memory_{part}_bytes": getattr(memory, part, None) for part in ("total", "used", "free")},
            "gpu_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "gpu_memory_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            "gpu_power_w": _scaled(self._ask(pynvml.nvmlDeviceGetPowerUsage), 1e-3),
        }


def _scaled(value: int | None, factor: float) -> float | None:
    return None if value is None else value * factor
