"""Real workers on pretend GPUs, with NVML answered here in the supervisor."""

import time
from types import SimpleNamespace

import pandas
import psutil
import pynvml
import pytest

from bench_runner.cli.main import main
from bench_runner.results.table import sweep_rows
from tests.harness import QUICK, ROOT, steps

WORK = [*QUICK, *steps(forward_s=0.02), "suite=inference", "timing.iterations=40"]


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def workers(_):
    return [SimpleNamespace(pid=p.pid) for server in psutil.Process().children() for p in server.children()]


@pytest.fixture
def on_card(monkeypatch, store):
    """Card N is at 40 + N degrees, and draws 100 W."""

    def run(*overrides, mask="0", **changed):
        answers = {
            "HandleByUUID": lambda uuid: int(uuid.removeprefix("GPU-card-")),
            "Temperature": lambda card, _: 40 + card,
            "UtilizationRates": lambda _: SimpleNamespace(gpu=90, memory=30),
            "MemoryInfo": lambda _: SimpleNamespace(total=8, used=3, free=5),
            "ClockInfo": lambda _, kind: 1500 if kind == pynvml.NVML_CLOCK_SM else 900,
            "PowerUsage": lambda _: 100_000,
            "TotalEnergyConsumption": lambda _: int(time.monotonic() * 100_000),
            "CurrentClocksEventReasons": lambda _: 0x4 | 0x1,
            "CurrentClocksThrottleReasons": refuse,
            "ComputeRunningProcesses": workers,
        }
        for name, answer in (answers | changed).items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer, raising=False)
        monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests/pretend_gpus:{ROOT}")
        monkeypatch.setenv("PRETEND_GPUS", "A,A")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert main([*WORK, "device=cuda:0", *overrides]) == 0
        (row,) = sweep_rows(store, store.latest_sweep())
        return row

    return run


@pytest.mark.parametrize("mask", ["1", "1,0", "GPU-card-1"])
def test_the_card_is_found_by_its_uuid_and_read_only_while_measuring(on_card, store, mask):
    row = on_card("timing.warmup=50", mask=mask)
    count = row["telemetry"]["gpu_temperature_c"].pop("count")
    assert row["telemetry"]["gpu_temperature_c"] == {"mean": 41, "std": 0, "min": 41, "max": 41}
    assert 2 <= count <= 40 * row["time_mean_s"] / 0.25 + 1
    assert (row["gpu_utilization_percent"], row["gpu_memory_free_bytes"], row["gpu_clock_mhz"]) == (90, 5, 1500)
    assert row["energy_per_item_j"] == pytest.approx(100 * row["time_s"], rel=0.05)
    assert (row["throttled"], row["power_capped"], row["gpu_shared"], row["warnings"]) == (False, True, False, None)
    series = pandas.read_parquet(store.telemetry_path).query("metric == 'gpu_power_w'")
    assert list(series.value) == [100] * count and series.time_s.diff().min() > 0.24


def test_what_nvml_refuses_is_null_with_one_warning(on_card):
    row = on_card(UtilizationRates=refuse, TotalEnergyConsumption=refuse, ComputeRunningProcesses=lambda _: [])
    assert (row["gpu_utilization_percent"], row["gpu_shared"], row["gpu_temperature_c"]) == (None, None, 40)
    (warning,) = row["warnings"].splitlines()
    assert "gpu_utilization_percent" in warning and "gpu_shared" in warning


@pytest.mark.parametrize(
    ("listed", "is_shared"),
    [(lambda card: [*workers(card), SimpleNamespace(pid=1)], True), (lambda _: [SimpleNamespace(pid=1)], False)],
    ids=["a_stranger", "ourselves_in_a_container"],
)
def test_a_shared_or_throttled_card_is_flagged(on_card, listed, is_shared):
    row = on_card(ComputeRunningProcesses=listed, CurrentClocksEventReasons=lambda _: 0x40)
    assert (row["gpu_shared"], "Another process" in row["warnings"]) == (is_shared, is_shared)
    assert row["throttled"] and "throttled by heat" in row["warnings"] and row["peak_memory_bytes"] < 1000


def test_on_the_cpu_there_is_its_load_and_nothing_of_a_card(sweep):
    (row,) = sweep(*WORK)
    assert 0 <= row["cpu_load_percent"] <= 100 and row["gpu_power_w"] is row["throttled"] is row["warnings"] is None
