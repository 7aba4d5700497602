from pathlib import Path

import pytest

from tests.harness import QUICK, needs, write
from tests.separators import narrow
from tests.slurm.jobs import parquet

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster"), needs("demucs")]

# As Demucs trains: Adam on a weighted L1 loss of the sources, with clipping, and a moving average.
STEP = """
import os
from pathlib import Path
import torch
from demucs.ema import ModelEMA

def step(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    average = ModelEMA(model, decay=0.999)
    source_weights = torch.tensor([1.0, 1.0, 1.0, 2.0])

    def train_on(mix, sources):
        losses = (model(mix) - sources).abs().mean((0, 2, 3))
        loss = (losses * source_weights).sum() / source_weights.sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
        if os.environ.get("WORLD_SIZE") == "2":
            total = sum(float(weight.detach().double().sum()) for weight in model.parameters())
            with Path({folder!r}, "rank-" + os.environ["RANK"]).open("a") as file:
                print(os.environ["SLURMD_NODENAME"], float(mix.sum()), total, file=file)

    return train_on
"""


def test_demucs_trains_with_its_own_step_and_its_stems_on_two_nodes(cli, store, samples):
    write("solver.py", STEP.format(folder=str(Path.cwd())))
    job = [*narrow("HTDemucs"), "model.step=solver.py:step", "data=stems", f"data.path={samples}/stems"]
    settings = ["batch_size=4", "data.workers=1", "suite.pipeline.accumulate=2", "suite.pipeline.checkpointing=true"]
    cli("-m", *QUICK, *job, "suite=pipeline", *settings, "world_size=2", "launcher=slurm", "launcher.nodes=2")
    (row,) = parquet(store).itertuples()
    assert (row.status, row.world_size, row.slurm_nodes, row.optimizers) == ("ok", 2, "node[1-2]", '["Adam"]')
    assert row.epoch_s > 0 and min(row.forward_s, row.backward_s, row.optimizer_s) > 0
    (nodes, mixes, weights), (other_nodes, other_mixes, other_weights) = (
        zip(*map(str.split, Path(f"rank-{rank}").read_text().splitlines()), strict=True) for rank in (0, 1)
    )
    assert (nodes[0], other_nodes[0]) == ("node1", "node2") and mixes[0] != other_mixes[0]
    assert weights == other_weights and weights[0] != weights[1]
