"""`verify.steps` with CUDA's own rounding, dropout and loss scale."""

import pytest
import torch

from tests.gpu.overrides import ALONE
from tests.harness import convnet

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]


@pytest.mark.parametrize(
    "setting",
    ["precision=amp_bf16", "precision=amp_fp16 suite.train.fused=true", "optimize=compile_reduce_overhead"],
)
def test_a_right_settings_loss_curve_holds(run, setting):
    step = [*convnet(width=64), "chunk_size=32", "batch_size=32", "suite=train", *ALONE]
    (row,) = run(*step, *setting.split(), "verify.steps=100")
    assert (row["status"], row["verified_steps"]) == ("ok", 100), row["error"]
    assert row["curve_deviation"] < 0.05
