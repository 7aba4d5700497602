"""What a user runs first on a GPU: a sweep of a separator, the shipped sweep, and a search."""

import pytest
import torch

from bench_runner.exporting.record import ExportRecord
from tests.exporting.folders import alone
from tests.harness import column

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
RESNET = ["model=resnet18", "chunk_size=64", "suite=inference"]


def test_a_separator_over_batch_chunk_precision_and_mode(run):
    rows = run(
        "model=waveunet", "batch_size=1,4", "chunk_size=1s,2s", "precision=fp32,amp_fp16", "optimize=default,jit"
    )
    assert column(rows, "status") == ["ok"] * 32, column(rows, "error")
    for small, large in zip(rows[:16], rows[16:], strict=True):
        assert large["peak_memory_bytes"] > small["peak_memory_bytes"]


def test_the_shipped_sweep(run):
    rows = run(*RESNET, "sweep=gpu")
    assert column(rows, "status") == ["ok"] * 27, column(rows, "error")


def test_tune_exports_an_answer_that_runs_alone(cli, record_property, tmp_path):
    limits = ["--max-error", "1e-2", "--budget", "90s", "--untrained"]
    record_property("output", cli("tune", *RESNET, "device=cuda:0", *limits, "--out", "out").out)
    assert ExportRecord.load(tmp_path / "out").measured["device"] == "cuda:0"
    alone("""
        x = torch.randn(3, 3, 64, 64, device="cuda")
        assert error(model.load()(x), original()(x)) < 2e-2
    """)
