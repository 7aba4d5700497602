"""The user's own step with their loader, accumulated, checkpointed and compiled."""

import pytest
import torch

from tests.gpu.overrides import ALONE
from tests.harness import ROOT, kept

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]


def test_an_own_step_takes_every_setting_at_once(run):
    data = ["data=custom", f"data.target={ROOT}/tests/own_steps.py:Pairs", "data.prefetcher=true"]
    job = [*kept("Net", "labelled", "step_of_parts", file="own_steps.py"), *data, "batch_size=8", "suite=pipeline"]
    settings = ["suite.pipeline.accumulate=2", "suite.pipeline.checkpointing=true", "precision=amp_fp16"]
    (row,) = run(*job, *settings, "optimize=compile", *ALONE)
    assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"]
    assert row["loss_scale"] > 1 and min(row["forward_s"], row["backward_s"], row["optimizer_s"]) > 0
