"""Predictions, breakdowns and limits on a real card."""

import json

import pytest
import torch

from bench_runner.memory.need import memory_needed
from tests.harness import column, exported, hungry, known

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
MIB = 2**20


@pytest.mark.parametrize("suite", ["inference", "train"])
@pytest.mark.parametrize(
    "model",
    [
        ["model=resnet50", "batch_size=64"],
        ["model=segnet", "batch_size=2", "chunk_size=1024"],
        [*hungry("Attends", "[batch,chunk,64]"), "batch_size=32", "chunk_size=2048"],
    ],
    ids=["resnet50", "segnet", "attention"],
)
def test_a_prediction_holds(cli, run, record_property, model, suite):
    (fit,) = json.loads(cli("fit", "device=cuda:0", *model, f"suite={suite}", "--format=json").out)
    record_property("prediction", fit)
    (row,) = run(*model, f"suite={suite}")
    assert not fit["is_estimate"] and fit["predicted_bytes"] == pytest.approx(row["peak_memory_bytes"], rel=0.1)
    assert row["peak_memory_bytes"] <= fit["high_bytes"]
    assert run(*model, f"suite={suite}", f"memory_limit={fit['needed_high_bytes']}")[0]["status"] == "ok"


def test_the_parts_of_a_known_peak(run):
    (row,) = run(*hungry("two_layers"), "suite=train", "batch_size=16384", "suite.train.optimizer=adam")
    parts = row["memory_parts"]
    assert (parts["weights"], parts["optimizer"]) == (2 * MIB, 4 * MIB) and parts["activations"] >= 128 * MIB
    assert sum(parts.values()) == row["peak_memory_bytes"] and min(parts.values()) > 0


def test_a_limit_makes_the_card_smaller(run):
    rows = run(*known("Allocates"), "suite=inference", "batch_size=64,8", "memory_limit=3GiB")
    assert column(rows, "status") == ["oom", "ok"] and "allocating 4.00 GiB in Allocates" in rows[0]["error"]
    assert 8 < rows[0]["predicted_largest_batch"] < 48


@pytest.mark.parametrize("setting", ["accumulate=4", "checkpointing=1", "fused=true"])
def test_the_step_settings_are_right_in_fp16(run, setting):
    model = [*hungry("Deep", "[batch,8,4096]"), "suite=train", "batch_size=16", "precision=amp_fp16"]
    (row,) = run(*model, "suite.train.optimizer=adamw", f"suite.train.{setting}")
    assert row["status"] == "ok" and row["verification"] in ("passed", "partial") and not row["skipped_steps"]


def test_the_weights_of_an_aot_package_count_as_memory(run):
    """32 MiB of them, which lie outside torch's allocator."""
    (row,) = run(*exported("Wide", "[batch,64]"), "optimize=aot", "verify.enabled=false", "baseline.enabled=false")
    assert memory_needed(row) > 31 * 2**20, row["error"]
