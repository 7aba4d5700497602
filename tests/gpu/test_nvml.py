"""Each use of NVML and of the machine's GPUs, against nvidia-smi or a known answer. The first GPU must be idle."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from bench_runner.cli.checkup import check_up
from bench_runner.devices.nvml import Card
from bench_runner.protocol import Requests
from bench_runner.run.free_gpus import free_gpus
from bench_runner.run.machine import Devices
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.run.workers.process import Deadline
from bench_runner.timing.telemetry import Telemetry
from tests.exporting.folders import python
from tests.harness import ROOT, experiment, known, needs, write

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

MIB, GIB = 2**20, 2**30
MATMULS = """
import torch

def build():
    return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4)))
"""
HEAVY = ["model=custom", "model.target=net.py:build", "model.input=[batch,4096]", "batch_size=2048", "suite=inference"]
ON_GPU = ["device=cuda:0", "timing.warmup=10", "timing.processes=1"]


@pytest.fixture(scope="module")
def gpu(pool):
    return Devices(pool).describe("cuda:0")


@pytest.fixture
def card(gpu):
    return Card(gpu["device_uuid"])


class Tenant:
    def __init__(self, process):
        self._process, self.pid = process, process.pid

    def send(self, line):
        print(line, file=self._process.stdin, flush=True)

    def __call__(self, line):
        self.send(line)
        return json.loads(self._process.stdout.readline())


@pytest.fixture
def tenant():
    """With a context on the first GPU."""
    command = [sys.executable, str(ROOT / "tests/gpu/tenant.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            (running := Tenant(process))("None")
            yield running
        finally:
            process.kill()


def told(value, what):
    if value is None:
        pytest.skip(f"NVML does not tell {what} here")
    return value


def smi(gpu, *fields):
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi")
    query = [f"--id=GPU-{gpu['device_uuid']}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(["nvidia-smi", *query], text=True).strip().split(", ")


def test_the_description_is_that_of_nvidia_smi(gpu, record_property):
    for name in ("device_name", "driver_version", "device_memory_bytes", "cuda_version", "cudnn_version"):
        record_property(name, gpu[name])
    name, driver, total_mib = smi(gpu, "name", "driver_version", "memory.total")
    assert (gpu["device_name"], gpu["driver_version"]) == (name, driver)
    assert gpu["device_memory_bytes"] == pytest.approx(float(total_mib) * MIB, rel=0.1)
    assert gpu["cudnn_version"] > 8000


def test_describing_makes_no_context(pool, card, record_property):
    free, processes = told(card.free_bytes(), "the free memory"), card.process_ids()
    with pool.client(None, Deadline(60)) as worker:
        assert worker.call(Requests.accelerators)["cards"] and worker.call(Requests.describe, device="cpu")
        record_property("describing_takes_bytes", taken := free - card.free_bytes())
        assert taken < 64 * MIB and card.process_ids() <= processes


def test_the_readings_are_those_of_nvidia_smi(gpu, card, record_property):
    began, readings = time.perf_counter(), card.readings()
    card.instant_power_w(), card.clock_events(), card.process_ids()
    record_property("one_reading_takes_s", time.perf_counter() - began)
    record_property("idle_readings", readings)
    assert [name for name, value in readings.items() if value is None] == []
    fields = ("temperature.gpu", "memory.total", "clocks.max.sm", "clocks.max.memory", "power.max_limit")
    temperature, total_mib, clock, memory_clock, watts = map(float, smi(gpu, *fields))
    assert readings["gpu_temperature_c"] == pytest.approx(temperature, abs=5)
    assert readings["gpu_memory_total_bytes"] == pytest.approx(total_mib * MIB, rel=0.01)
    assert 100 < readings["gpu_clock_mhz"] <= clock and 100 < readings["gpu_memory_clock_mhz"] <= memory_clock
    assert 1 < readings["gpu_power_w"] < watts and card.clock_events() is not None


def test_an_idle_card_is_not_busy(card):
    assert card.why_busy() is None


def test_a_known_allocation(card, tenant, record_property):
    free, own = told(card.free_bytes(), "the free memory"), tenant("process_bytes()")
    used = card.readings()["gpu_memory_used_bytes"]
    tenant(f"hold({GIB})")
    record_property("one_gib_takes_bytes", taken := free - card.free_bytes())
    record_property("knows_our_process_id", tenant.pid in card.process_ids())
    assert (taken, card.readings()["gpu_memory_used_bytes"] - used) == pytest.approx((GIB, GIB), rel=0.02)
    if tenant.pid in card.process_ids():
        assert tenant("process_bytes()") - own == pytest.approx(GIB, rel=0.02)


def test_a_card_that_another_program_fills_is_busy(pool, gpu, card, tenant, record_property):
    tenant(f"hold({gpu['device_memory_bytes'] // 2})")
    notes, devices = [], Devices(pool)
    chosen = free_gpus(devices, notes.append)
    record_property("notes", notes)
    assert devices.describe("cuda:0") == gpu and any(note.startswith("cuda:0 is busy") for note in notes)
    assert chosen == [0] or 0 not in chosen


def test_under_load_the_power_agrees_with_the_energy_counter(card, tenant, record_property):
    told(card.energy_j(), "the energy")
    tenant.send("burn(30)")
    time.sleep(1.5)  # NVML's means cover a second.
    began, before, powers = time.monotonic(), card.energy_j(), []
    for _ in range(20):
        time.sleep(0.1)
        powers.append(card.instant_power_w())
    watts, readings = (card.energy_j() - before) / (time.monotonic() - began), card.readings()
    record_property("counter_w", watts)
    record_property("instant_w", powers)
    record_property("busy_readings", readings)
    assert readings["gpu_utilization_percent"] > 80 and readings["gpu_power_w"] == pytest.approx(watts, rel=0.2)
    told(powers[0], "the instant power")
    assert statistics.fmean(powers) == pytest.approx(watts, rel=0.15)


def test_a_short_window_after_idling_gives_the_energy_of_a_long_one(gpu, card, tenant, record_property):
    def watts(seconds):
        time.sleep(1.5)
        tenant("burn(0.05)")  # the shortest warm-up
        telemetry = Telemetry(gpu["device_uuid"])
        with telemetry.measuring([tenant.pid]):
            tenant(f"burn({seconds})")
        record_property(f"mean_of_the_last_second_after_{seconds}_s_w", card.readings()["gpu_power_w"])
        record_property(f"over_{seconds}_s_w", found := telemetry.columns(items_a_second=1)["energy_per_item_j"])
        return found

    short, long = watts(0.15), watts(2)
    assert told(short, "the instant power") == pytest.approx(told(long, "the energy"), rel=0.25)


def test_a_row_has_its_cards_readings(sweep, gpu, record_property):
    write("net.py", MATMULS)
    (row,) = sweep(*HEAVY, "timing.iterations=200", base=ON_GPU)
    assert row["status"] == "ok", row["error"]
    for name in ("energy_per_item_j", "gpu_power_w", "gpu_utilization_percent", "context_memory_bytes", "warnings"):
        record_property(name, row[name])
    assert row["device_uuid"] == gpu["device_uuid"] and row["gpu_shared"] is not True and row["throttled"] is not None
    assert row["context_memory_bytes"] is None or 50 * MIB < row["context_memory_bytes"] < 2 * GIB
    assert row["energy_per_item_j"] * row["throughput"] == pytest.approx(row["gpu_power_w"], rel=0.3)


def test_a_row_says_that_its_card_was_shared(sweep, card, tenant, record_property):
    told(card.process_ids() or None, "the processes")
    write("net.py", MATMULS)
    (row,) = sweep(*HEAVY, "timing.iterations=10", base=ON_GPU)
    record_property("warnings", row["warnings"])
    assert row["gpu_shared"] is True and "Another process was using the GPU" in row["warnings"], row["error"]


def test_workers_can_use_cuda_after_a_library_has_counted_the_gpus_without_nvml(monkeypatch, tmp_path):
    write("counts_gpus.py", "import torch\ntorch._C._cuda_getDeviceCount()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    request = {"config": experiment(*known("Scales")).plain, "benchmark": "inference", "cache_dir": str(tmp_path)}
    with WorkerPool(["counts_gpus"]) as pool, pool.client(None, Deadline(60)) as worker:
        assert worker.call(Requests.prepare, request | {"device": "cuda:0"})["facts"]["parameters"] == 1


@needs("transformers", "torchao")
def test_importing_transformers_beside_torchao_does_not_start_cuda():
    code = (
        "from bench_runner.run.workers.fork_server import preload; preload(['transformers.modeling_utils', 'torchao'])"
    )
    assert (
        python(
            "-c",
            f"import sys; sys.path[:0] = [{str(ROOT)!r}]; {code}; import torch; print(torch.cuda.is_initialized())",
        ).split()[-1]
        == "False"
    )


def test_doctor_finds_the_toolkit_that_torch_would_use(warm_server, tmp_path, record_property):
    home = pytest.importorskip("torch.utils.cpp_extension").CUDA_HOME
    finding = next(one for one in check_up(tmp_path, print) if one.topic == "cuda toolkit")
    record_property("cuda_toolkit", finding.text)
    assert (finding.fix is None) == bool(home and Path(home, "include/cuda.h").exists())
