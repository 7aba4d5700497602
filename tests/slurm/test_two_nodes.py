from pathlib import Path

import pytest

from tests.harness import QUICK, is_running, write
from tests.slurm.jobs import parquet

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

MODEL = """
import os, signal
from pathlib import Path
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        if "RANK" in os.environ:
            who = f"{{os.environ['SLURMD_NODENAME']}} {{os.getpid()}}"
            Path({folder!r}, f"rank-{{os.environ['RANK']}}").write_text(who)
            if os.environ["RANK"] == "1" and len(x) == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)

def build():
    return Net(4, 4)
"""


def test_ranks_on_two_nodes_train_from_the_snapshot_and_outlive_a_dead_rank(cli, store, cluster):
    write("ddp.py", MODEL.format(folder=str(Path.cwd())))
    model = ["model=custom", "model.target=ddp.py:build", "model.input=[batch,4]", "suite=[train,pipeline]"]
    slurm = ["launcher=slurm", "launcher.nodes=2", "launcher.jobs=1", "launcher.wait=false"]
    with cluster.paused():
        cli("-m", *QUICK, *model, "world_size=2", "batch_size=2,4", *slurm)
        Path("ddp.py").unlink()
    cli("status", "--follow", code=1)
    table = parquet(store)
    assert list(table.status) == ["crashed", "crashed", "ok", "ok"] and table.error.iloc[0].startswith("Rank 1")
    assert set(table.slurm_nodes) == {"node[1-2]"} and table.scaling_efficiency[2:].gt(0).all()
    nodes, pids = zip(*(Path(f"rank-{rank}").read_text().split() for rank in (0, 1)), strict=True)
    cluster.wait_until_empty(60)
    assert nodes == ("node1", "node2") and not any(is_running(int(pid)) for pid in pids)
