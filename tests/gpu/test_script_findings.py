"""A read that waits for the GPU is a finding only if the GPU then idles."""

import sys

import pytest
import torch

from bench_runner.profiling.command import profile_script
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from tests.profiling.finding import is_planted

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

SCRIPT = """
import time
import torch

model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda().eval()
x = torch.randn(4096, 4096, device="cuda")
with torch.no_grad():
    while True:
        total = model(x).sum()
        total.item()  # planted
        time.sleep({host_s})
"""


@pytest.mark.parametrize("host_s", [0, 0.02])
def test_a_read_keeps_the_hosts_work_from_overlapping(tmp_path, host_s):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(host_s=host_s))
    findings = profile_script(ScriptCommand.parse([sys.executable, str(script)]), 4, Listener()).findings
    waits = [finding for finding in findings if finding.kind == "device_wait"]
    assert [is_planted(finding) for finding in waits] == [True] * (host_s > 0)
