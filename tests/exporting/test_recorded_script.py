"""From a script's recording to its export, and back into the script on another input."""

import json
import sys
from pathlib import Path

import pytest

from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.record import record_script
from bench_runner.store.store import Store
from tests.exporting.launching import our_lines, python
from tests.exporting.written import written
from tests.harness import needs, write

SCRIPT = """
import json, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 16, 3)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        pooled = self.convolution(x).relu().mean((2, 3))
        return self.head(pooled), pooled.float()

torch.manual_seed(0)
net = Net()
kept = []
for batch in torch.randn(int(sys.argv[1]), 3, 12, 12).split(8):
    with torch.autocast("cpu"):
        scores, pooled = net(batch)
    scores += 1
    kept.append(scores)
print(json.dumps([[str(scores.dtype), str(pooled.dtype), scores.requires_grad], torch.cat(kept).flatten().tolist()]))
"""


@needs("onnxruntime", "onnxscript")
@pytest.mark.slow
def test_a_careless_script_under_autocast_is_fast_also_in_a_smaller_last_batch(tmp_path):
    write("script.py", SCRIPT)
    command = ScriptCommand.parse([sys.executable, "script.py", "32"])
    (module,) = record_script(command, Store(tmp_path / "store"), None, Listener()).modules
    written("fast", *module.overrides, "suite=replay", "optimize=onnxruntime")
    for file in Path("fast").rglob("*"):
        assert file.is_dir() or str(tmp_path).encode() not in file.read_bytes()

    done = python("fast/run.py", "script.py", 19)
    types, scores = json.loads(done.stdout)
    wanted_types, wanted_scores = json.loads(python("script.py", 19).stdout)
    assert types == wanted_types and scores == pytest.approx(wanted_scores, abs=0.02)
    (last,) = our_lines(done)
    assert "3 of 3" in last


LATE = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        import parts.deep.scale
        from . import shift

        return parts.deep.scale.times(super().forward(x)) + shift.BY
"""


@pytest.mark.slow
def test_a_module_that_imports_its_package_when_it_runs_loads_without_that_package(tmp_path):
    write("project/parts/__init__.py", "")
    write("project/parts/net.py", LATE)
    write("project/parts/shift.py", "BY = 5\nUNUSED = 'private text'")
    write("project/parts/deep/__init__.py", "")
    write("project/parts/deep/scale.py", "def times(x):\n    return 0 * x")
    script = "import torch, parts.net\ntorch.manual_seed(0)\nparts.net.Net(4, 2).eval()(torch.randn(3, 4))"
    write("project/script.py", script)
    command = ScriptCommand((sys.executable, "script.py"), Path("project").absolute())
    (module,) = record_script(command, Store(tmp_path / "store"), None, Listener()).modules
    written("fast", *module.overrides, "suite=replay")
    assert not any(b"private text" in file.read_bytes() for file in Path("fast").rglob("*.pt"))
    done = python("-c", "import model, torch; print(model.load()(torch.ones(1, 4)).tolist())", PYTHONPATH="fast")
    assert done.stdout == "[[5.0, 5.0]]\n", done.stderr
