"""Timing, memory, precision and several cards. CUDA runs only in workers, so no failure spreads."""

import pytest
import torch

from bench_runner.data.sample_data import write_stems
from bench_runner.devices import nvml
from tests.gpu.overrides import ALONE, own
from tests.harness import column, convnet, delayed, known

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def test_a_kernel_of_known_length(run):
    inference, train = run(*own("Spins"))
    assert (inference["time_s"], inference["queued_time_s"]) == pytest.approx((0.02, 0.02), rel=0.1)
    assert (train["forward_s"], train["backward_s"]) == pytest.approx((0.02, 0.02), rel=0.1)
    assert train["queued_time_s"] == pytest.approx(0.04, rel=0.1) and inference["driver_version"]


def test_a_small_step_is_quicker_with_the_queue_full(run):
    (row,) = run(*known("Scales"), "suite=inference", "timing.iterations=500")
    assert row["queued_time_s"] < row["time_s"]


def test_a_known_allocation_and_a_real_out_of_memory(run):
    rows = run(*known("Allocates"), "suite=inference", "batch_size=1,65536,2")
    assert column(rows, "status") == ["ok", "oom", "ok"]
    assert column(rows, "peak_memory_bytes")[::2] == pytest.approx([64 * 2**20, 128 * 2**20], rel=0.02)
    assert rows[0]["reserved_memory_bytes"] >= rows[0]["peak_memory_bytes"]


def test_a_model_paired_against_itself(run):
    """It has no convolution, so cuDNN's autotuning changes nothing."""
    settings = ["suite=inference", "cudnn_benchmark=true", "timing.processes=4", "verify.enabled=false"]
    (row,) = run(*own("Rounds", "[batch,512]"), "batch_size=65536", *settings)
    assert row["paired"] and row["speedup"] == pytest.approx(1, abs=0.02)


def test_two_that_nearly_fill_the_card_are_not_paired(run):
    (row,) = run(*own("HoldsNearlyHalfTheCard"), "suite=inference", "cudnn_benchmark=true", "verify.enabled=false")
    assert row["paired"] is False, row["warnings"]


@pytest.mark.parametrize(("precision", "result"), [("fp32_strict", 1 + 2**-12), ("tf32", 1)])
def test_tf32_is_on_or_off_whatever_the_model_sets(run, precision, result):
    model = own("AllowsTf32" if precision == "fp32_strict" else "Rounds", "[batch,512]")
    (row,) = run(*model, "batch_size=512", "suite=inference", f"precision={precision}", *ALONE)
    assert row["output_max"] == result


@pytest.mark.parametrize("precision", ["amp_fp16", "amp_bf16", "fp16", "bf16"])
def test_each_precision(run, precision):
    for row in run(*convnet(width=64), "chunk_size=64", "batch_size=8", f"precision={precision}", *ALONE):
        assert row["verification"] in ("passed", "partial"), row["error"]
        assert row["relative_error"] > 1e-5


def test_the_pipeline_sees_idle_time_and_the_card_is_read(run):
    data = [*delayed(read_s=0.1), "data.workers=2", "data.prefetcher=false,true", "timing.iterations=20"]
    for row in run(*own("Spins"), *data, "suite=pipeline"):
        assert (row["forward_s"], row["backward_s"], row["time_s"]) == pytest.approx((0.02, 0.02, 0.05), rel=0.15)
        assert row["data_wait_s"] == pytest.approx(0.01, abs=0.005) and row["bottleneck"] == "data"
        assert row["gpu_utilization_percent"] > 20 and row["energy_per_item_j"] > 0 and row["gpu_shared"] is not True


def test_a_separator_in_every_benchmark(run, tmp_path):
    pytest.importorskip("soundfile")
    write_stems(tmp_path / "stems")
    overrides = ["model=waveunet", "chunk_size=1s", "batch_size=4", "data=stems", "data.path=stems", *ALONE]
    rows = run(*overrides, "precision=fp32,amp_fp16", "suite=[pipeline,validate,track]", "suite.track.length=5s")
    assert column(rows, "status") == ["ok"] * 6, column(rows, "error")
    full, half = (row["sdr_db"] for row in rows if row["benchmark"] == "validate")
    assert half == pytest.approx(full, abs=0.1)


@needs_two
def test_second_device(run):
    (row,) = run(*own("Spins"), "suite=inference", "device=cuda:1")
    assert (row["device"], row["time_s"]) == ("cuda:1", pytest.approx(0.02, rel=0.1))


@needs_two
def test_two_ranks_and_a_job_on_each_gpu(run):
    (row,) = run(*own("Spins"), "suite=train", "device=cuda", "world_size=2", "batch_size=2")
    assert row["scaling_efficiency"] > 0.8
    assert len(set(column(run(*own("Spins"), "suite=inference", "device=cuda", "seed=range(8)"), "device_uuid"))) > 1


def test_only_nvidias_cards_get_the_tolerance_of_tf32(run):
    (row,) = run(*known("Scales"), "suite=inference")
    assert row["has_tf32"] == (not torch.version.hip and nvml.common_capability() >= (8, 0))
