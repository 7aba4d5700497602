"""An export's run.py, in a script that runs on the card."""

import pytest
import torch

from tests.exporting.folders import BRIEFLY
from tests.exporting.launching import our_lines, python
from tests.gpu.overrides import ALONE
from tests.harness import ROOT, exported, write

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
SCRIPT = """
import torch
from tests.exported_models import Scorer

net = Scorer().eval().cuda()
x = torch.randn(2, 16, device="cuda")
state = torch.cuda.get_rng_state()
found = net(x).scores
assert torch.equal(torch.cuda.get_rng_state(), state)
wanted = Scorer.forward(net, x).scores
assert 0 < (found - wanted).abs().max() < 0.05
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), net.head.weight) for y in (found, wanted)))
"""


def test_a_forgotten_no_grad_is_fast_and_right(run, cli):
    (row,) = run(*exported("Scorer"), "batch_size=2", "precision=amp_fp16", *ALONE)
    cli("export", row["signature"], "--out", "out", "--untrained", *BRIEFLY)
    done = python("out/run.py", write("script.py", SCRIPT), PYTHONPATH=f"{ROOT}:{ROOT / '.venv-gpu'}")
    assert done.returncode == 0, done.stderr
    (last,) = our_lines(done)
    assert "1 of 1" in last
