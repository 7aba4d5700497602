import sys
from pathlib import Path

import pytest

import bench_runner
from bench_runner.devices import host_memory
from tests.fake_gpu import FakeCuda
from tests.harness import QUICK, VERIFIED, column, experiment, hungry, write

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")


def test_the_limit_is_exact_and_no_part_of_the_signature(sweep):
    model = [*hungry("two_layers"), "suite=inference", "batch_size=1024"]
    fits, beyond = sweep(*model, f"memory_limit=11MiB,{11 * MIB - 1}")
    assert (fits["status"], beyond["status"], beyond["time_s"]) == ("ok", "oom", None)
    assert fits["signature"] == beyond["signature"] == experiment(*QUICK, *model).signature
    assert "8.00 MiB for activations" in beyond["error"] and "tanh in 1 (Tanh)" in beyond["error"]


@on_linux
def test_an_oom_row_says_what_was_being_allocated_and_what_would_fit(sweep):
    model = [*hungry("Hoards", mib=8), "suite=inference", "memory_limit=100MiB"]
    beyond, following = sweep(*model, "batch_size=1000,12")
    assert "It was allocating 8.00 MiB in Hoards at hungry_models.py:" in beyond["error"]
    assert beyond["predicted_largest_batch"] == 12 and "batch_size=12 is predicted to fit in 100 MiB" in beyond["error"]
    assert beyond["peak_memory_bytes"] is None and following["status"] == "ok"


@on_linux
def test_memory_outside_torch_counts(sweep):
    rows = sweep(*hungry("Hoards", mib=8, library="numpy"), "suite=inference", "memory_limit=64MiB", "batch_size=4,64")
    assert column(rows, "status") == ["ok", "oom"] and rows[1]["predicted_largest_batch"] is None


def test_a_baseline_beyond_the_limit_gives_no_speed_up(sweep):
    model = [*hungry("Deep", "[batch,8,512]"), "suite=train", "batch_size=16", "suite.train.accumulate=4"]
    (row,) = sweep(*model, "memory_limit=6MiB", "baseline.enabled=true", base=VERIFIED)
    assert (row["status"], row["baseline_status"], row["speedup"], row["verification"]) == ("ok", "oom", None, "passed")


@pytest.mark.slow
@on_linux
def test_a_model_that_allocates_without_end_is_oom_by_default_and_the_sweep_goes_on(start):
    """In a job of 1.5 GiB, so that the test does not fill the machine."""
    model = [*QUICK, *hungry("Hoards", in_constructor="false,true", mib="null,8"), "suite=inference"]
    command = start("-m", *model, env={"SLURM_MEM_PER_NODE": "1536"})
    out, errors = command.communicate()
    rows = bench_runner.load().sort_values("position")
    assert command.returncode == 0 and list(rows.status) == ["oom", "ok", "oom", "ok"], out + errors
    stopped = rows.iloc[2]
    assert "The host's memory ran short" in stopped.error
    assert "in hoard" in Path(f"outputs/xps/{stopped.signature}/runs/{stopped.run_id}.log").read_text()


@pytest.mark.parametrize(
    ("limit", "stat"),
    [
        ("memory.max", "anon {0}\nfile 9999999999\nshmem {0}\n"),
        ("memory.limit_in_bytes", "total_rss {0}\ntotal_shmem {0}"),
    ],
)
@pytest.mark.quick
def test_a_containers_limit_bounds_the_room(monkeypatch, limit, stat):
    write(f"box/{limit}", f"{1024 * MIB}\n")
    write("box/memory.stat", stat.format(400 * MIB))
    write(f"box/inner/{limit}", "max\n")
    monkeypatch.setattr(
        host_memory, "_own_cgroups", lambda: [(Path(folder), limit) for folder in ("box/inner", "box", "no")]
    )
    monkeypatch.setattr(host_memory, "_cgroups", host_memory._cgroups.__wrapped__)
    assert host_memory.room_bytes() == (1024 - 800 - 128) * MIB


@pytest.mark.quick
def test_on_cuda_the_context_counts_against_the_limit():
    cuda = FakeCuda()
    shares = []
    cuda.set_per_process_memory_fraction = lambda share, index: shares.append((share, index))
    for gib in (3, 0.5, 99):
        cuda.device(1).limit_memory(int(gib * 2**30))
    assert shares == [(0.25, 1), (0.0, 1), (1.0, 1)]
