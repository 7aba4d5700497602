"""The mixes that `fit` names, and a cluster's plan, on real cards."""

import json

import pytest
import torch

from bench_runner.memory.need import memory_needed
from tests.harness import hungry

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
DEEP = [*hungry("Deep", "[batch,8,4096]"), "device=cuda"]


def test_each_mix_fits_on_the_card(cli, run):
    step = [*DEEP, "suite=train", "batch_size=1024"]
    (answer,) = json.loads(cli("fit", *step, "--max-memory=5GiB", "--format=json").out)
    assert answer["fits"] == "no" and answer["would_fit"]
    for mix in answer["would_fit"]:
        (row,) = run(*step, *mix["overrides"].split(), "baseline.enabled=false", "verify.enabled=false")
        assert row["peak_memory_bytes"] <= mix["high_bytes"] and memory_needed(row) <= 5 * 2**30


def test_an_epochs_gpu_hours_and_the_share_of_communication(run):
    ranks = min(2, torch.cuda.device_count())
    (row,) = run(*DEEP, "suite=pipeline", "batch_size=64", "data.items=64000", f"world_size={ranks}")
    assert row["epoch_gpu_hours"] == pytest.approx(ranks * row["epoch_s"] / 3600) and row["epoch_core_hours"] is None
    assert (row["communication_share"] is None) == (ranks == 1)
