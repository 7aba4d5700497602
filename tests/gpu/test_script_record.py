"""A script's module is measured on the GPU, against the script's own setting."""

import sys
from pathlib import Path

import pytest
import torch

import bench_runner
from tests.gpu.conftest import ON_GPU
from tests.harness import write

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

SCRIPT = """
import torch

class Net(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + self.offset

torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
net = Net(8, 16, 3).cuda().eval().to(memory_format=torch.channels_last)
net.offset = torch.ones(16, 1, 1, device="cuda")
with torch.inference_mode(), torch.autocast("cuda"):
    for items in (2, 4, 4):
        net(torch.randn(items, 8, 32, 32, device="cuda"))
"""


def test_the_scripts_own_setting_is_the_default_and_the_baseline(warm_server):
    write(Path("infer.py"), SCRIPT)
    [row] = bench_runner.sweep(*ON_GPU[1:], script=[sys.executable, "infer.py"], progress=False).itertuples()
    assert (row.status, row.calls, row.device) == ("ok", 3, "cuda:0")
    assert (row.precision, row.optimize, row.cudnn_benchmark) == ("amp_fp16", "channels_last", True)
    assert row.verification == "passed"
