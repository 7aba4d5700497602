"""A GPU's time goes to the phase that queued it, and watching adds no wait."""

import sys
from pathlib import Path

import pytest
import torch

from bench_runner.profiling.command import profile_script
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]

SCRIPT = """\
import sys, time, torch
sys.path.insert(0, {folder!r})
from spins import Spins

net = Spins().cuda()
x = torch.ones(4, device="cuda")
ahead = 0
for step in range(80):
    loss = net(x).sum()
    loss.backward()
    ahead += not torch.cuda.current_stream().query()
    time.sleep(0.010)  # while the GPU works
    loss.item()
    time.sleep(0.010)
assert ahead >= 78, f"The host ran ahead of the GPU in only {{ahead}} steps."
"""


def test_phases_have_the_gpus_times(tmp_path, record_property):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(folder=str(Path(__file__).parent)))
    profile = profile_script(ScriptCommand.parse([sys.executable, str(script)]), 60, Listener())
    record_property("step_phases_s", profile.step_phases_s)
    assert profile.has_finished
    assert profile.device == "cuda:0"
    for phase, seconds in {"forward": 0.020, "backward": 0.020, "other": 0.010}.items():
        assert profile.step_phases_s[phase] == pytest.approx(seconds, abs=0.0025)
