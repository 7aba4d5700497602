"""What NVIDIA's management library says about one card. Whatever it refuses is None."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from bench_runner.core import units

_POWER_INSTANT = 186  # NVML_FI_DEV_POWER_INSTANT, which early releases of pynvml 12 do not name
_IDLE_MEMORY_SHARE = 0.25  # The driver and a desktop take less than this.


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the answer of one of NVML's functions, or None if it refuses."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def common_capability() -> tuple[int, int] | None:
    """Returns the compute capability, if every card of the machine has the same."""
    _ask(pynvml.nvmlInit)
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    capabilities = {_capability(index) for index in range(count)}
    _ask(pynvml.nvmlShutdown)
    if len(capabilities) != 1:
        return None
    return capabilities.pop()


def _capability(index: int) -> tuple[int, int] | None:
    handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return None
    return _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)


def _handle_of(uuid: str) -> Any:
    """Returns the handle of a card or of a MIG slice, whether or not its UUID has a prefix."""
    bare_uuid = uuid.removeprefix("GPU-").removeprefix("MIG-")
    for prefix in ("GPU-", "MIG-"):
        handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, prefix + bare_uuid)
        if handle is not None:
            return handle
    return None


class Card:
    """One GPU as NVML sees it. It is found by its UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        _ask(pynvml.nvmlInit)
        self._handle = _handle_of(uuid)

    def driver_version(self) -> str | None:
        return _ask(pynvml.nvmlSystemGetDriverVersion)

    def process_bytes(self) -> int | None:
        """Returns this process's memory on the card. In a container NVML may list it under the host's id instead."""
        for process in self._processes():
            if process.pid == os.getpid():
                return process.usedGpuMemory
        return None

    def process_ids(self) -> set[int]:
        return {process.pid for process in self._processes()}

    def why_busy(self) -> str | None:
        """Returns what would disturb or stop a new worker, as far as NVML tells."""
        mode = self._ask(pynvml.nvmlDeviceGetComputeMode)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return "its compute mode admits no process"
        in_the_way = self.process_ids()
        # This process only waits, so its own context is in the way only where there can be no second.
        if mode != pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
            in_the_way.discard(os.getpid())
        if in_the_way:
            return f"process {min(in_the_way)} is using it"
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)  # which also has the processes of other containers
        if memory and memory.used > _IDLE_MEMORY_SHARE * memory.total:
            return f"{units.size(memory.used)} of its memory are taken"
        return None

    def free_bytes(self) -> int | None:
        return getattr(self._ask(pynvml.nvmlDeviceGetMemoryInfo), "free", None)

    def instant_power_w(self) -> float | None:
        """Returns the power at this moment. From Ampere on, nvmlDeviceGetPowerUsage is the last second's mean."""
        fields = self._ask(pynvml.nvmlDeviceGetFieldValues, [_POWER_INSTANT])
        if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        return _from_milli(fields[0].value.uiVal)

    def energy_j(self) -> float | None:
        """Returns the energy that the whole card has used since the driver was loaded."""
        return _from_milli(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption))

    def clock_events(self) -> int | None:
        """Returns a bit for each reason that the clocks are held down."""
        # Older drivers know only the second name.
        for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
            if hasattr(pynvml, name):
                reasons = self._ask(getattr(pynvml, name))
                if reasons is not None:
                    return reasons
        return None

    def readings(self) -> dict[str, float | None]:
        """Returns the card's telemetry at this moment, by column."""
        utilization = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        return {
            "gpu_temperature_c": self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            "gpu_utilization_percent": getattr(utilization, "gpu", None),
            "gpu_memory_utilization_percent": getattr(utilization, "memory", None),
            "gpu_memory_total_bytes": getattr(memory, "total", None),
            "gpu_memory_used_bytes": getattr(memory, "used", None),
            "gpu_memory_free_bytes": getattr(memory, "free", None),
            "gpu_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "gpu_memory_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            "gpu_power_w": _from_milli(self._ask(pynvml.nvmlDeviceGetPowerUsage)),
        }

    def _processes(self) -> list[Any]:
        return self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._handle is None:
            return None
        return _ask(function, self._handle, *arguments)


def _from_milli(value: int | None) -> float | None:
    """Returns milliwatts as watts, or millijoules as joules."""
    if value is None:
        return None
    return value * 1e-3
