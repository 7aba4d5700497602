"""Real workers on pretend GPUs, with NVML answered here in the supervisor."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pandas
import psutil
import pynvml
import pytest

from bench_runner.cli.main import main
from bench_runner.store.rows import sweep_rows
from bench_runner.timing import telemetry
from tests.fake_nvml import instant_power, pretend, refuse, workers
from tests.harness import QUICK, steps, wait_until

pytestmark = pytest.mark.xdist_group("shared_machine")

FRESH_SERVER = pytest.mark.slow  # Each run on pretend cards starts an interpreter that imports torch.
WORK = [*QUICK, *steps(forward_s=0.02), "suite=inference", "timing.iterations=40"]


def warnings_of(row):
    """Less the one that depends on what else this machine is doing."""
    return [line for line in (row["warnings"] or "").splitlines() if not line.startswith("The CPU was shared")]


@pytest.fixture
def on_card(monkeypatch, store):
    def run(*overrides, mask="0", **changed):
        idle = workers(None)  # of a fork server that earlier tests left running

        def on_this_card(card):
            return [worker for worker in workers(card) if worker not in idle]

        pretend(monkeypatch, "A,A", mask, **{"ComputeRunningProcesses": on_this_card} | changed)
        assert main([*WORK, "device=cuda:0", *overrides]) == 0
        (row,) = sweep_rows(store, store.latest_sweep())
        return row

    return run


@pytest.mark.parametrize(
    "mask", ["1", pytest.param("1,0", marks=FRESH_SERVER), pytest.param("GPU-card-1", marks=FRESH_SERVER)]
)
def test_the_card_is_found_by_its_uuid_and_read_only_while_measuring(on_card, store, mask):
    row = on_card("timing.warmup=50", mask=mask, TotalEnergyConsumption=refuse)
    count = row["telemetry"]["gpu_temperature_c"].pop("count")
    assert row["telemetry"]["gpu_temperature_c"] == {"mean": 41, "std": 0, "min": 41, "max": 41}
    assert 2 <= count <= 40 * row["time_mean_s"] / 0.25 + 1
    assert (row["gpu_utilization_percent"], row["gpu_memory_free_bytes"], row["gpu_clock_mhz"]) == (90, 7, 1500)
    assert row["energy_per_item_j"] == pytest.approx(110 * row["time_s"])
    assert (row["throttled"], row["power_capped"], row["gpu_shared"], warnings_of(row)) == (False, True, False, [])
    series = pandas.read_parquet(store.telemetry_path).query("metric == 'gpu_power_w'")
    assert list(series.value) == [110] * count and series.time_s.diff().min() > 0.24


NO_INSTANT = {"FieldValues": instant_power(0, pynvml.NVML_ERROR_NOT_SUPPORTED)}


@pytest.mark.parametrize(
    ("seconds", "changed", "watts"),
    [
        (1.1, {}, 100),
        (1.1, NO_INSTANT, 100),
        (1.1, {"TotalEnergyConsumption": refuse}, 110),
        (0.9, {}, 110),
        (0.15, {}, 110),
        (0.05, {}, None),
        (0.9, NO_INSTANT, None),
        (0.9, {"FieldValues": refuse}, None),
    ],
)
@pytest.mark.quick
def test_energy_is_never_from_the_mean_power_of_the_last_second(monkeypatch, seconds, changed, watts):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(telemetry, "time", clock)
    pretend(monkeypatch, "A", "0", **{"TotalEnergyConsumption": lambda _: round(clock.now * 100_000)} | changed)
    meter = telemetry.Telemetry("card-0")
    for _ in range(3):
        clock.now += 5
        with meter.measuring([]):
            clock.now += seconds
    assert meter.columns(items_a_second=4)["energy_per_item_j"] == (watts and pytest.approx(watts / 4))


@FRESH_SERVER
def test_what_nvml_refuses_is_null_with_one_warning(on_card):
    row = on_card(UtilizationRates=refuse, TotalEnergyConsumption=refuse, ComputeRunningProcesses=lambda _: [])
    assert (row["gpu_utilization_percent"], row["gpu_shared"], row["gpu_temperature_c"]) == (None, None, 40)
    (warning,) = warnings_of(row)
    assert "gpu_utilization_percent" in warning and "gpu_shared" in warning


@FRESH_SERVER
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
    assert 0 <= row["cpu_load_percent"] <= 100 and row["gpu_power_w"] is row["throttled"] is None
    assert not warnings_of(row)


@pytest.fixture
def on_one_core():
    """Confines this process to a core. Gives the function that starts a busy program, by default on that core."""
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs Linux")
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {max(cores)})

        def start(code="while True: pass"):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", code]))
            stack.callback(process.kill)
            return process.pid

        start.other_cores = os.sched_getaffinity(os.getppid()) - {max(cores)}  # xdist may leave this process one
        yield start


def test_a_row_says_that_another_program_kept_its_core_busy(sweep, pool, on_one_core):
    pool.wait_until_ready()
    on_one_core()
    (row,) = sweep(*WORK)
    assert row["cpu_shared"] is True and "The CPU was shared" in row["warnings"]


def is_shared(pid, seconds=0.5):
    meter = telemetry.Telemetry(None)
    with meter.measuring([pid]):
        time.sleep(seconds)
    return meter.columns(1)["cpu_shared"]


def test_a_workers_own_children_and_programs_on_other_cores_do_not_count(on_one_core):
    worker = on_one_core("import os\nparent = os.getpid()\nif os.fork(): os.wait()\nwhile os.getppid() == parent: pass")
    wait_until(psutil.Process(worker).children)
    if on_one_core.other_cores:
        os.sched_setaffinity(on_one_core(), on_one_core.other_cores)
    assert (is_shared(worker), is_shared(worker, 0.01)) == (False, None)
    on_one_core()
    assert is_shared(worker) is True


def test_with_a_core_to_spare_another_program_counts_only_if_the_worker_waits(on_one_core):
    if not on_one_core.other_cores:
        pytest.skip("needs two cores")
    worker, other, spare = on_one_core(), on_one_core(), {max(on_one_core.other_cores)}
    os.sched_setaffinity(0, os.sched_getaffinity(0) | spare)
    assert is_shared(worker) is True
    os.sched_setaffinity(other, spare)
    assert is_shared(worker) is False
