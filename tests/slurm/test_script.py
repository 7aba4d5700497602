import sys
from pathlib import Path

import pytest

from tests.harness import QUICK, write
from tests.slurm.jobs import only_row

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

SCRIPT = """
import torch

class Net(torch.nn.Linear):
    pass

net = Net(4, 4).eval()
for items in (1, 2, 3):
    net(torch.ones(items, 4))
"""


def test_a_job_replays_a_recording_whose_script_is_gone(cli, store, cluster):
    write(Path("infer.py"), SCRIPT)
    with cluster.paused():
        cli(*QUICK, "launcher=slurm", "launcher.wait=false", "--", sys.executable, "infer.py")
        Path("infer.py").unlink()
    cluster.wait_until_empty()
    row = only_row(store)
    assert (row.model, row.benchmark, row.status, row.calls) == ("Net", "replay", "ok", 3) and row.slurm_job_id
