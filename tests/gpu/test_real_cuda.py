"""What `make test-gpu` runs."""

import pandas
import pytest
import torch

from bench_runner.data.samples import write_stems
from tests.harness import ROOT, column, convnet, delayed, known

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

ON_GPU = ["device=cuda", "timing.warmup=3", "timing.iterations=10", "timing.processes=1"]
SPINS = ["model=custom", f"model.target={ROOT}/tests/gpu/spins.py:Spins", "model.input=[batch,4]"]


def test_asynchronous_work_is_timed_to_its_end(sweep):
    inference, train = sweep(*SPINS, base=ON_GPU)
    assert inference["time_s"] == pytest.approx(0.02, rel=0.1)
    assert (train["forward_s"], train["backward_s"]) == pytest.approx((0.02, 0.02), rel=0.1)


def test_allocator_peak_and_out_of_memory(sweep):
    rows = sweep(*known("Allocates"), "suite=inference", "batch_size=1,65536,2", base=ON_GPU)
    assert column(rows, "status") == ["ok", "oom", "ok"]
    assert column(rows, "peak_memory_bytes")[::2] == pytest.approx([64 * 2**20, 128 * 2**20], rel=0.02)
    assert rows[0]["reserved_memory_bytes"] >= rows[0]["peak_memory_bytes"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_second_device(sweep):
    (row,) = sweep(*SPINS, "suite=inference", "device=cuda:1", base=ON_GPU)
    assert (row["device"], row["time_s"]) == ("cuda:1", pytest.approx(0.02, rel=0.1))


def test_cuda_graphs_and_aot_are_verified_and_their_memory_is_seen(sweep):
    modes = "optimize=default,compile_reduce_overhead,aot"
    eager, *others = sweep(*convnet(width=64), "chunk_size=256", "batch_size=8", "suite=inference", modes, base=ON_GPU)
    for row in others:
        assert (row["status"], row["verification"], row["paired"]) == ("ok", "passed", True), row["error"]
        assert row["peak_memory_bytes"] > eager["peak_memory_bytes"] / 4


def test_short_sweep(cli):
    common = ["-m", *ON_GPU, "batch_size=8", "chunk_size=128"]
    tables = [
        cli(*common, "precision=glob(*)", "baseline.enabled=false").out,
        cli(*common, "suite=inference", "optimize=channels_last,jit,compile", "cudnn_benchmark=true").out,
        cli(*ON_GPU, "model=waveunet", "chunk_size=1s", "precision=amp_fp16").out,
    ]
    results = pandas.read_parquet("outputs/results.parquet")
    print(*tables)
    not_ok = results[results.status != "ok"]
    assert not_ok.error.str.contains("Ampere").all(), not_ok.error.tolist()
    assert results.device.eq("cuda:0").all() and results.driver_version.notna().all()


def test_the_pipeline_sees_idle_time_and_the_card_is_read(sweep):
    data = [*delayed(read_s=0.1), "data.workers=2", "data.prefetcher=false,true", "timing.iterations=20"]
    for row in sweep(*SPINS, *data, "suite=pipeline", base=ON_GPU):
        assert (row["forward_s"], row["backward_s"], row["time_s"]) == pytest.approx((0.02, 0.02, 0.05), rel=0.15)
        assert row["data_wait_s"] == pytest.approx(0.01, abs=0.005) and row["bottleneck"] == "data"
        assert row["gpu_utilization_percent"] > 20 and row["energy_per_item_j"] > 0 and row["gpu_shared"] is not True


def test_demucs_step_and_validation(sweep, tmp_path):
    pytest.importorskip("soundfile")
    write_stems(tmp_path / "stems")
    overrides = ["model=waveunet", "chunk_size=1s", "batch_size=4", "data=stems", "data.path=stems"]
    rows = sweep(*overrides, "precision=fp32,amp_fp16", "suite=[pipeline,validate]", base=ON_GPU)
    assert column(rows, "status") == ["ok"] * 4, column(rows, "error")
    assert rows[0]["gradient_norm"] > 0 and rows[1]["sdr_db"] == pytest.approx(rows[3]["sdr_db"], abs=0.1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_and_a_job_on_each_gpu(sweep):
    (row,) = sweep(*SPINS, "suite=train", "world_size=2", "batch_size=2", base=ON_GPU)
    assert row["scaling_efficiency"] > 0.8
    assert len(set(column(sweep(*SPINS, "suite=inference", "seed=range(8)", base=ON_GPU), "device_uuid"))) > 1
