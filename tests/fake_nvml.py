"""Answers NVML in this process, for the cards of tests/pretend_gpus."""

import time
from types import SimpleNamespace

import psutil
import pynvml

from tests.harness import ROOT


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def workers(_):
    return [SimpleNamespace(pid=p.pid) for server in psutil.Process().children() for p in server.children()]


def instant_power(milliwatts, code=pynvml.NVML_SUCCESS):
    def answer(_, ids):
        assert ids == [pynvml.NVML_FI_DEV_POWER_INSTANT]
        fields = (pynvml.c_nvmlFieldValue_t * 1)()
        fields[0].nvmlReturn, fields[0].value.uiVal = code, milliwatts
        return fields

    return answer


def pretend(monkeypatch, names, mask, **changed):
    """Card N is at 40 + N degrees. Its counter grows by 100 W, its power is 110 W, and the last second's mean 40 W."""
    answers = {
        "HandleByUUID": lambda uuid: int(uuid.removeprefix("GPU-card-")),
        "Temperature": lambda card, _: 40 + card,
        "UtilizationRates": lambda _: SimpleNamespace(gpu=90, memory=30),
        "MemoryInfo": lambda _: SimpleNamespace(total=8, used=1, free=7),
        "ClockInfo": lambda _, kind: 1500 if kind == pynvml.NVML_CLOCK_SM else 900,
        "PowerUsage": lambda _: 40_000,
        "FieldValues": instant_power(110_000),
        "TotalEnergyConsumption": lambda _: int(time.monotonic() * 100_000),
        "CurrentClocksEventReasons": lambda _: 0x4 | 0x1,
        "CurrentClocksThrottleReasons": refuse,
        "ComputeRunningProcesses": workers,
        "ComputeMode": lambda _: pynvml.NVML_COMPUTEMODE_DEFAULT,
    }
    for name, answer in (answers | changed).items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer, raising=False)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests/pretend_gpus:{ROOT}")
    monkeypatch.setenv("PRETEND_GPUS", names)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
